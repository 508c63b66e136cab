import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from batchline.codecs import eas
from batchline.codecs.oip.schema import SCHEMA
from batchline.codecs.protobuf import DESCRIPTOR_SET

SCRIPT = Path(__file__).parents[2] / "scripts/compile_protos.py"


def test_descriptor_set_matches_the_proto_files(tmp_path):
    fresh = tmp_path / "fresh.binpb"
    subprocess.run([sys.executable, SCRIPT, fresh], check=True)
    assert FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes()) == (
        FileDescriptorSet.FromString(fresh.read_bytes())
    ), "run scripts/compile_protos.py"


@pytest.mark.parametrize("message", [SCHEMA.ModelInferRequest, eas.SCHEMA.PredictRequest])
def test_messages_leave_the_default_pool_to_other_clients(message):
    assert message.DESCRIPTOR.file.pool is not descriptor_pool.Default()
