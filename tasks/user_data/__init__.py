"""From a user's file to training and test data: reading, inference of the columns' roles, and encoding."""

from .assembly import DataSet, encode_inputs, get_signature, load_data_set
from .options import Options

__all__ = ["DataSet", "Options", "encode_inputs", "get_signature", "load_data_set"]
