"""Makes recordings: speech with espeak-ng, and files of each format with PyAV."""

import io
import subprocess
import wave
from functools import cache

import av
import numpy as np

RATE = 16_000
SENTENCES = (
    "The weather is very nice today, and we are going to the park.",
    "Please call me tomorrow morning, because I have a question about the meeting.",
    "My brother works in a small office near the station.",
    "We would like to order two cups of coffee and a glass of water.",
    "The children were playing in the garden when it started to rain.",
    "She opened the window and looked at the people in the street.",
    "Thank you for your letter, which arrived on Monday afternoon.",
    "This computer is much faster than the one that I had last year.",
    "The first train leaves at seven, and the second one an hour later.",
    "Everyone in the family wanted to know what happened next.",
    "It is important to read the instructions before you begin.",
    "They travelled around the world for almost three years.",
)
# The muxer and the encoder of each kind of file.
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}


@cache
def spoken(text, voice="en-us"):
    """The samples of `text`, at 16 kHz."""
    command = ["espeak-ng", "--stdout", "-s", "140", "-v", voice, text]
    made = subprocess.run(command, capture_output=True, check=True).stdout
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(made)) as file:
        frames = [f for frame in [*file.decode(audio=0), None] for f in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(np.float32) / 2**15


def speech_of(sentences):
    """The sentences in a row, with a short pause after each."""
    return np.concatenate([np.pad(spoken(sentence), (0, RATE // 2)) for sentence in sentences])


def tone(seconds, rate=RATE, pitch=440):
    return np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate, dtype="f4") / 2


def wav(samples, rate=RATE, channels=1):
    """A WAV file as Python's own library writes it, with the same sound on each channel."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.repeat(samples * 2**15, channels).astype("<i2").tobytes())
    return file.getvalue()


def encoded(samples, kind, rate=RATE, layout="mono", codec=None, **options):
    """A file of 16 kHz `samples`, resampled to `rate`. `options` are the muxer's."""
    muxer, usual = FORMATS.get(kind, (kind, None))
    frame = av.AudioFrame.from_ndarray(samples[None].astype("f4"), "flt", "mono")
    frame.rate, frame.pts = RATE, 0
    with av.open(file := io.BytesIO(), "w", muxer, container_options=options) as container:
        stream = container.add_stream(codec or usual, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
