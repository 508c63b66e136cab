"""The Open Inference Protocol's gRPC messages, with the parts of Triton's that are served."""

from batchline.codecs.protobuf import Schema

SERVICE = "inference.GRPCInferenceService"

_MODEL = {1: "string name", 2: "string version"}
_TENSOR = {1: "string name", 2: "string datatype", 3: "repeated int64 shape"}
_PARAMETERS = "map InferParameter parameters"
_CALL = {1: "string model_name", 2: "string model_version", 3: "string id", 4: _PARAMETERS}
_PHASES = "success fail queue compute_input compute_infer compute_output cache_hit cache_miss"
_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_UNARY = (
    "ServerLive ServerReady ModelReady ServerMetadata ModelMetadata ModelInfer "
    "ModelConfig ModelStatistics RepositoryIndex"
)

PHASES = _PHASES.split()
SCHEMA = Schema(
    "inference",
    {
        "ServerLiveRequest": {},
        "ServerLiveResponse": {1: "bool live"},
        "ServerReadyRequest": {},
        "ServerReadyResponse": {1: "bool ready"},
        "ModelReadyRequest": _MODEL,
        "ModelReadyResponse": {1: "bool ready"},
        "ServerMetadataRequest": {},
        "ServerMetadataResponse": _MODEL | {3: "repeated string extensions"},
        "ModelMetadataRequest": _MODEL,
        "ModelMetadataResponse": {
            1: "string name",
            2: "repeated string versions",
            3: "string platform",
            4: "repeated TensorMetadata inputs",
            5: "repeated TensorMetadata outputs",
        },
        "TensorMetadata": _TENSOR,
        "ModelInferRequest": _CALL
        | {
            5: "repeated InferTensor inputs",
            6: "repeated InferRequestedOutputTensor outputs",
            7: "repeated bytes raw_input_contents",
        },
        "ModelInferResponse": _CALL
        | {5: "repeated InferTensor outputs", 6: "repeated bytes raw_output_contents"},
        "ModelStreamInferResponse": {
            1: "string error_message",
            2: "ModelInferResponse infer_response",
        },
        "InferTensor": _TENSOR | {4: _PARAMETERS, 5: "InferTensorContents contents"},
        "InferRequestedOutputTensor": {1: "string name", 2: _PARAMETERS},
        "InferTensorContents": {
            1: "repeated bool bool_contents",
            2: "repeated int32 int_contents",
            3: "repeated int64 int64_contents",
            4: "repeated uint32 uint_contents",
            5: "repeated uint64 uint64_contents",
            6: "repeated float fp32_contents",
            7: "repeated double fp64_contents",
            8: "repeated bytes bytes_contents",
        },
        "InferParameter": {
            1: "oneof bool bool_param",
            2: "oneof int64 int64_param",
            3: "oneof string string_param",
            4: "oneof double double_param",
            5: "oneof uint64 uint64_param",
        },
        "ModelConfigRequest": _MODEL,
        "ModelConfigResponse": {1: "ModelConfig config"},
        "ModelConfig": {
            1: "string name",
            2: "string platform",
            4: "int32 max_batch_size",
            5: "repeated ModelInput input",
            6: "repeated ModelOutput output",
            11: "ModelDynamicBatching dynamic_batching",
            17: "string backend",
            19: "ModelTransactionPolicy model_transaction_policy",
        },
        "ModelInput": {
            1: "string name",
            2: "DataType data_type",
            4: "repeated int64 dims",
            8: "bool optional",
        },
        "ModelOutput": {1: "string name", 2: "DataType data_type", 3: "repeated int64 dims"},
        "ModelDynamicBatching": {2: "uint64 max_queue_delay_microseconds"},
        "ModelTransactionPolicy": {1: "bool decoupled"},
        "ModelStatisticsRequest": _MODEL,
        "ModelStatisticsResponse": {1: "repeated ModelStatistics model_stats"},
        "ModelStatistics": _MODEL
        | {
            3: "uint64 last_inference",
            4: "uint64 inference_count",
            5: "uint64 execution_count",
            6: "InferStatistics inference_stats",
        },
        "InferStatistics": {n: f"StatisticDuration {name}" for n, name in enumerate(PHASES, 1)},
        "StatisticDuration": {1: "uint64 count", 2: "uint64 ns"},
        "RepositoryIndexRequest": {1: "string repository_name", 2: "bool ready"},
        "RepositoryIndexResponse": {1: "repeated ModelIndex models"},
        "ModelIndex": _MODEL | {3: "string state", 4: "string reason"},
    },
    {"DataType": {number: f"TYPE_{name}" for number, name in enumerate(_TYPES.split())}},
    {
        "GRPCInferenceService": {name: f"{name}Request {name}Response" for name in _UNARY.split()}
        | {"ModelStreamInfer": "stream ModelInferRequest ModelStreamInferResponse"}
    },
)
