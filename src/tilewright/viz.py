"""Pictures of a schedule: its dataflow, its iteration variables and its tree."""

from tilewright.kernels.viz.dot import render
from tilewright.kernels.viz.views import viz_dataflow_graph, viz_itervar_relationship_graph, viz_schedule_tree

__all__ = ["render", "viz_dataflow_graph", "viz_itervar_relationship_graph", "viz_schedule_tree"]
