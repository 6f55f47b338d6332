"""Settings, errors and the gRPC protocol, shared by the client and the three services."""
