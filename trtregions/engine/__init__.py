"""Gets TensorRT's layers from builds, engine files and recordings, and reads them."""
