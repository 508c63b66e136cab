import pytest

from batchline.codecs.transcriptions import read_form
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.generation import generating_signature
from batchline.core.data.transcription import Segment, subtitles, transcribing_signature
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.versions import InspectionResult, Version

FILE = {"file": [b"sound"]}


def items_of(fields, signature=None):
    inspection = InspectionResult(signature or transcribing_signature(["en", "de"]))
    version = Version("uid", "ears", 1, VersionConfig(), inspection)
    texts = {name: [v] if isinstance(v, str) else v for name, v in fields.items()}
    return read_form({"model": ["ears"], **texts}, FILE).items(version)


def test_a_forms_fields_become_the_items_parameters():
    fields = {"language": "de", "prompt": "Ada", "temperature": "0.5", "response_format": "vtt"}
    (block,) = items_of(fields | {"stream": "false", "include[]": ""}).blocks
    assert block.row(0)["audio"].item() == b"sound"
    assert block.parameters == {
        "language": "de", "prompt": "Ada", "temperature": 0.5, "subtitles": "vtt", "details": False,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"language": "fr"}, "parameters.language"),
        ({"language": ["en", "de"]}, "language"),
        ({"temperature": "1.5"}, "parameters.temperature"),
        ({"temperature": "nan"}, "parameters.temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "stream"),
        ({"timestamp_granularities[]": "segment"}, "timestamp_granularities"),
        (
            {"timestamp_granularities[]": ["segment", "word"], "response_format": "verbose_json"},
            "timestamp_granularities",
        ),
        ({"include[]": "logprobs"}, "include"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy[type]"),
        ({"file": "talk.mp3"}, "file"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, path):
    with pytest.raises(BatchlineError) as raised:
        items_of(fields)
    assert raised.value.path == path


def test_a_version_of_another_kind_is_refused():
    with pytest.raises(BadRequest, match="ears@1 does not transcribe speech"):
        items_of({}, generating_signature(chats=True))


def test_subtitles_keep_a_text_from_ending_its_cue_or_starting_another():
    texts = [(0, 59.9996, " a\n\n<b> & c"), (3599.5, 3661.02, " x --> y")]
    segments = [Segment(0, *each, [], 0, 0, 0, 0) for each in texts]
    assert subtitles(segments, "srt") == (
        "1\n00:00:00,000 --> 00:01:00,000\na <b> & c\n\n2\n00:59:59,500 --> 01:01:01,020\nx → y\n\n"
    )
    assert subtitles(segments, "vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na &lt;b&gt; &amp; c\n\n"
        "00:59:59.500 --> 01:01:01.020\nx --&gt; y\n\n"
    )
    assert (subtitles([], "srt"), subtitles([], "vtt")) == ("", "WEBVTT\n\n")
