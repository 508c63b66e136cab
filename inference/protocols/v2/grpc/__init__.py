"""The Open Inference Protocol over gRPC. Needs the grpc extra."""
