"""Defines the input, outputs and parameters of every version that turns speech into text."""

import html
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from batchline.core.data.parameters import Parameters, ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Tensors, object_array

AUDIO = TensorSpec("audio", "BYTES", ())
# How the files that hold recordings are usually named.
AUDIO_SUFFIXES = (
    ".flac", ".m4a", ".mp3", ".mp4", ".mpga", ".oga", ".ogg", ".opus", ".wav", ".webm",
)  # fmt: skip

_OUTPUTS = (
    TensorSpec("text", "STRING", ()),
    TensorSpec("language", "STRING", ()),
    TensorSpec("duration", "FP64", ()),
    TensorSpec("segment_starts", "FP64", (-1,)),
    TensorSpec("segment_ends", "FP64", (-1,)),
    TensorSpec("segment_texts", "STRING", (-1,)),
)
_OPTIONAL_OUTPUTS = (
    TensorSpec("subtitles", "STRING", (), optional=True),
    TensorSpec("details", "STRING", (), optional=True),
)
_PARAMETERS = (
    ParameterSpec("prompt", "string", description="Names and spellings to expect"),
    ParameterSpec("temperature", "number", 0.0, 0, 1, description="0 takes the likeliest words"),
    ParameterSpec("subtitles", "string", choices=("srt", "vtt"), description="Also return these"),
    ParameterSpec("details", "boolean", False, description="Also return tokens and scores"),
)


class Recording(msgspec.Struct, frozen=True):
    """One item: an audio file, with parameters that the signature has checked."""

    audio: bytes = b""
    language: str = ""
    prompt: str = ""
    temperature: float = 0.0
    subtitles: Literal["", "srt", "vtt"] = ""
    details: bool = False


class Segment(msgspec.Struct, frozen=True):
    """A phrase of a transcript, with its times in seconds. The scores are its whole window's."""

    # Where its window starts, in hundredths of a second.
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Window(msgspec.Struct, frozen=True, array_like=True):
    """What the model made of one stretch of a recording, which is 30 seconds at most."""

    segments: list[Segment]
    # Where the next window starts, in hundredths of a second.
    next_seek: int
    # These are the whole recording's. The language is empty until speech has been heard.
    language: str
    language_name: str
    duration: float


def transcribing_signature(languages: Sequence[str], default: str | None = None) -> Signature:
    """Return the signature of a version that transcribes the languages with these codes."""
    language = ParameterSpec(
        "language", "string", default, choices=tuple(languages), description="Default: detected"
    )
    return Signature((AUDIO,), _OUTPUTS + _OPTIONAL_OUTPUTS, (language, *_PARAMETERS))


def transcribes(signature: Signature) -> bool:
    """Return whether this is the signature of a version that turns speech into text."""
    return signature.inputs == (AUDIO,) and signature.outputs[: len(_OUTPUTS)] == _OUTPUTS


def read_recording(inputs: Tensors, parameters: Parameters) -> Recording:
    return msgspec.convert({**parameters, "audio": inputs[AUDIO.name].item()}, Recording)


def transcript_outputs(recording: Recording, text: str, windows: Sequence[Window]) -> Tensors:
    """Return the outputs of a recording whose last window has ended."""
    segments, last = [segment for window in windows for segment in window.segments], windows[-1]
    outputs = {
        "text": object_array([text], ()),
        "language": object_array([last.language], ()),
        "duration": np.array(last.duration, np.float64),
        "segment_starts": np.array([segment.start for segment in segments], np.float64),
        "segment_ends": np.array([segment.end for segment in segments], np.float64),
        "segment_texts": object_array([s.text.strip() for s in segments], (len(segments),)),
    }
    if recording.subtitles:
        outputs["subtitles"] = object_array([subtitles(segments, recording.subtitles)], ())
    if recording.details:
        numbered = [{"id": at, **msgspec.structs.asdict(s)} for at, s in enumerate(segments)]
        details = {"language": last.language_name, "segments": numbered}
        outputs["details"] = object_array([msgspec.json.encode(details).decode()], ())
    return outputs


def subtitles(segments: Sequence[Segment], form: Literal["srt", "vtt"]) -> str:
    """Write segments as a SubRip or a WebVTT file, with one cue of one line for each."""
    cues = ["WEBVTT"] if form == "vtt" else []
    for number, segment in enumerate(segments, 1):
        times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
        text = " ".join(segment.text.split())
        if form == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}")
        else:
            # SubRip has no escapes, and players take a line with an arrow for a cue's times.
            cues.append(f"{number}\n{times.replace('.', ',')}\n{text.replace('-->', '→')}")
    return "".join(f"{cue}\n\n" for cue in cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
