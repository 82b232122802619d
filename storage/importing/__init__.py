"""Reads the logs of TVM's three tuners into the `imported` view."""
