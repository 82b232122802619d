"""Devices on other machines. A Dask scheduler keeps the list of them and their queues; we add no tracker."""
