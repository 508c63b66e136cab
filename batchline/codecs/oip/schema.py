"""Loads the Open Inference Protocol's gRPC messages, which `proto/inference.proto` defines."""

from batchline.codecs.protobuf import Schema

SERVICE = "inference.GRPCInferenceService"
SCHEMA = Schema("inference")
