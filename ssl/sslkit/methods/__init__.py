"""The method contract, one file per pretext task, and their shared heads and losses."""

from sslkit.encoders.backbone import Backbone
from sslkit.encoders.molecule_encoder import GraphBackbone
from sslkit.methods.contract import Batch, GraphMethod, Lesson, Method, Outputs, Progress, Task, Views, Workload
from sslkit.settings import Settings
from sslkit.views.graph_views import GraphView
from sslkit.views.view import View, ViewBatch

__all__ = [
    "Backbone",
    "Batch",
    "GraphBackbone",
    "GraphMethod",
    "GraphView",
    "Lesson",
    "Method",
    "Outputs",
    "Progress",
    "Settings",
    "Task",
    "View",
    "ViewBatch",
    "Views",
    "Workload",
]
