"""Compile batchline/codecs/proto/*.proto into the descriptor set that the package loads.

python scripts/compile_protos.py [OUTPUT]
"""

import sys
from pathlib import Path

from grpc_tools import protoc

FOLDER = Path(__file__).resolve().parent.parent / "batchline/codecs/proto"

if __name__ == "__main__":
    output = sys.argv[1] if sys.argv[1:] else FOLDER / "descriptors.binpb"
    # gRPC reflection shows these names to clients.
    names = [f"batchline/{path.name}" for path in sorted(FOLDER.glob("*.proto"))]
    options = [f"--proto_path=batchline={FOLDER}", f"--descriptor_set_out={output}"]
    sys.exit(protoc.main(["protoc", *options, *names]))
