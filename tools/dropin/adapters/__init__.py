"""What knows a framework's classes. An adapter uses only the kernels' public names."""
