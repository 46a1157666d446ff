"""The protocol buffers of TensorFlow's checkpoint format, which it does not export."""

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

__all__ = ["CheckpointState", "TrackableObjectGraph"]
