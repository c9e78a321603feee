"""The backend's gRPC services, and the code that builds their replies."""
