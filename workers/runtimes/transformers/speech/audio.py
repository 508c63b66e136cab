"""Decodes an audio file into mono samples at 16 kHz, a little at a time."""

import ctypes
import io
import math
import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any

import av
import numpy as np

from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidInput
from workers.runtimes.transformers.speech.framing import check_framing, stated_mp3_frames

RATE = 16_000

_FORMATS = "wav, mp3, flac, ogg, m4a or webm"
# FFmpeg has hundreds of other demuxers, and some, such as playlists, open what a file names.
_DEMUXERS = "wav,mp3,flac,ogg,mov,matroska"
_MIN_RATE, _MAX_RATE, _MAX_CHANNELS = 1_000, 768_000, 64
# Files that play well often end in a packet or two of something else.
_MAX_BAD_PACKETS = 4
# The tags between MP3 files that were joined come as packets that cannot be decoded.
_TAG = re.compile(b"ID3|TAG")
# A gap in a file's times is filled with silences of this many seconds.
_PAUSE = 0.1
# An MP3 packet that is larger than any frame holds something else too.
_MP3_FRAME_BYTES = 4096
# About a second's worth, by which an MP3 file's own count may be out.
_SPARE_MP3_FRAMES = 40
# Opening an MP4 file indexes every packet that each track claims to have, in 24 bytes each.
_MAX_TRACKS, _MAX_ALLOCATION_BYTES = 16, 2**26

# PyAV has no name for this limit of FFmpeg's, which holds for the whole process.
ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(_MAX_ALLOCATION_BYTES))


class Samples:
    """Reads a recording forwards, and holds only the samples from the last read's start on.

    Reading raises InvalidInput if the file is damaged, of another format, or over `max_seconds`.
    """

    def __init__(self, file: bytes, max_seconds: float) -> None:
        self._chunks = _decode(file, max_seconds)
        self._held = np.zeros(0, np.float32)
        # How many samples have been decoded so far.
        self.length = 0

    def read(self, start: int, end: int) -> Array:
        """Return the samples from `start` to `end`, or to the recording's end if that is sooner."""
        first, parts = self.length - len(self._held), [self._held]
        assert first <= start
        while self.length < end and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            self.length += len(chunk)
        self._held = np.concatenate(parts)[start - first :]
        return self._held[: end - start]


def _decode(file: bytes, max_seconds: float) -> Iterator[Array]:
    with _open(file) as container:
        if not container.streams.audio:
            raise _refusal("the file has no audio track")
        frames = _frames(container, file, max_seconds)
        try:
            # Joined recordings may differ in all of these, and a resampler takes one form.
            for _, alike in groupby(frames, lambda f: (f.format.name, f.layout.name, f.rate)):
                resampler = av.AudioResampler("flt", None, RATE)
                for frame in alike:
                    yield from map(_mono, resampler.resample(frame))
                yield from map(_mono, resampler.resample(None))
        except av.FFmpegError as error:
            raise _refusal(f"the file is damaged: {error.strerror}") from None


def _open(file: bytes) -> Any:
    if not file:
        raise _refusal("the file is empty")
    check_framing(file)
    options = {
        "format_whitelist": _DEMUXERS,
        "protocol_whitelist": "none",
        "max_streams": str(_MAX_TRACKS),
        # Otherwise opening would decode the first picture of a video, of any size.
        "codec_whitelist": _audio_decoders(),
    }
    try:
        return av.open(io.BytesIO(file), "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, ValueError, OverflowError):
        raise _refusal(f"expected a {_FORMATS} file, {_seen(file)}") from None


def _frames(container: Any, file: bytes, max_seconds: float) -> Iterator[Any]:
    """Yield the first audio track's frames, each checked before it is resampled."""
    stream, kind = container.streams.audio[0], container.format.name
    if stream.codec_context is None:
        raise _refusal("its audio is in an encoding that FFmpeg cannot decode")
    # How much has been yielded, and when the next frame is due by the file's own clock.
    seconds, due, count = 0.0, math.inf, 0
    for frame in _decoded(container.demux(stream), kind == "mp3"):
        _check_form(frame)
        length = frame.samples / frame.rate
        gap = 0 if frame.time is None else frame.time - due
        due = (due if frame.time is None else frame.time) + length
        pauses = round(gap / _PAUSE) if gap > 2 * _PAUSE else 0
        if pauses and kind == "flac":
            raise _refusal(f"the file is damaged at {seconds:.1f} s: {gap:.1f} s are missing")
        seconds, count = seconds + pauses * _PAUSE + length, count + 1
        if seconds > max_seconds + 1e-3:
            raise _refusal(
                f"the recording is longer than {max_seconds} s (runtime_options.max_audio_seconds)"
            )
        # A call's recording has no packets while nobody speaks, and later times must hold.
        yield from (_pause() for _ in range(pauses))
        yield frame
    if kind == "mp3" and count + _SPARE_MP3_FRAMES < (frames := stated_mp3_frames(file)):
        raise _refusal(f"the file is cut off or damaged: it has {count} of its {frames} frames")
    if not count and stream.frames:
        raise _refusal("the file is damaged: none of its audio can be found")
    # The other containers' lengths may be estimates.
    if kind.startswith(("flac", "mov")) and stream.duration:
        stated = float(stream.duration * stream.time_base)
        if max(seconds, due if seconds else 0) < stated - 1:
            raise _refusal(f"the file is cut off: it has {seconds:.1f} of its {stated:.1f} s")


def _decoded(packets: Iterator[Any], mp3: bool) -> Iterator[Any]:
    """Yield the packets' frames, passing over an MP3 file's tags and a few bad packets."""
    seconds, bad, in_tag, skipped = 0.0, 0, False, False
    for packet in packets:
        try:
            frames, cause = packet.decode(), ""
        except av.FFmpegError as error:
            frames, cause = [], error.strerror or "it cannot be decoded"
        if frames and skipped:
            raise _refusal(f"the file is damaged at {seconds:.1f} s: a part of it is not audio")
        # A tag with a picture comes in several packets.
        in_tag = bool(mp3 and cause and (in_tag or _TAG.search(bytes(packet))))
        if not in_tag:
            bad += bool(cause)
            skipped |= mp3 and packet.size > _MP3_FRAME_BYTES
        if bad > _MAX_BAD_PACKETS:
            raise _refusal(f"the file is damaged at {seconds:.1f} s: {cause}")
        seconds += sum(frame.samples / (frame.rate or 1) for frame in frames)
        yield from frames
    if bad and not seconds:
        raise _refusal("the file is damaged: none of its audio can be decoded")


def _check_form(frame: Any) -> None:
    channels = frame.layout.nb_channels
    if not (_MIN_RATE <= frame.rate <= _MAX_RATE and channels <= _MAX_CHANNELS):
        raise _refusal(
            f"expected {_MIN_RATE} to {_MAX_RATE} Hz and at most {_MAX_CHANNELS} channels, "
            f"got {frame.rate} Hz and {channels}"
        )


def _pause() -> Any:
    frame = av.AudioFrame.from_ndarray(np.zeros((1, round(_PAUSE * RATE)), "f4"), "flt", "mono")
    frame.rate = RATE
    return frame


def _mono(frame: Any) -> Array:
    mixed: Array = frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)
    # A file of floats can hold anything. This bound leaves room for 16-bit values saved as floats.
    if not np.abs(mixed).max(initial=0) < 1e6:
        raise _refusal("the file is damaged: it has samples that are huge, or not numbers")
    return mixed


@cache
def _audio_decoders() -> str:
    return ",".join(name for name in av.codecs_available if _decodes_audio(name))


def _decodes_audio(name: str) -> bool:
    try:
        return av.Codec(name, "r").type == "audio"
    except ValueError:
        return False


def _seen(file: bytes) -> str:
    if file.startswith((b"UklGR", b"SUQz", b"ZkxhQ", b"T2dnU", b"GkXf", b"data:")):
        return 'got its base64 text; send the bytes, or in JSON {"b64": "…"}, encoded once'
    if file.startswith((b"http://", b"https://")):
        return "got a URL; send the file itself"
    return f"got {len(file)} bytes that are of another format, damaged or cut off"


def _refusal(problem: str) -> InvalidInput:
    return InvalidInput(problem, "audio")
