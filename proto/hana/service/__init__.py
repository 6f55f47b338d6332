"""Service infrastructure: gRPC server and client, RPC handling, logging and process launch."""
