import base64
import io
import tracemalloc

import av
import numpy as np
import pytest

from batchline.core.errors import InvalidInput
from tests.support.speech import FORMATS, RATE, encoded, tone, wav
from workers.runtimes.transformers.speech.audio import Samples


def decoded(file, max_seconds=60):
    return Samples(file, max_seconds).read(0, 10**9)


def assert_is_tone(samples, seconds):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.1)
    middle = samples[RATE // 4 :][: RATE // 2]
    assert np.abs(np.fft.rfft(middle)).argmax() * 2 == 440
    assert 0.3 < middle.max() < 0.6


def refusal(file, max_seconds=60):
    with pytest.raises(InvalidInput) as raised:
        decoded(file, max_seconds)
    assert raised.value.path == "audio"
    return raised.value.message


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_its_sound_at_16_khz(kind):
    assert_is_tone(decoded(encoded(tone(1), kind, 48_000, "stereo")), 1)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (11_025, 6), (44_100, 8), (96_000, 13)])
def test_any_rate_and_channels_are_mixed_to_one(rate, channels):
    assert_is_tone(decoded(wav(tone(1, rate), rate, channels)), 1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("webm", {"live": "1"}),
        ("mp4", {"codec": "aac", "movflags": "frag_keyframe+empty_moov"}),
        ("wav", {"codec": "pcm_mulaw", "rate": 8000}),
        ("wav", {"codec": "pcm_s24le"}),
        ("flac", {"layout": "7.1", "codec": "flac"}),
    ],
    ids=["chrome", "safari", "telephone", "studio", "surround"],
)
def test_files_as_recorders_write_them_are_read_whole(kind, options):
    samples = decoded(encoded(tone(1), kind, **options))
    assert len(samples) / RATE == pytest.approx(1, abs=0.1)
    assert samples.max() > 0.05


def test_a_wav_from_a_pipe_and_joined_mp3_files_with_odd_tags_are_read_whole():
    file = wav(tone(1))
    assert_is_tone(decoded(file[:4] + b"\xff" * 4 + file[8:40] + b"\xff" * 4 + file[44:]), 1)
    parts = [encoded(tone(1), "mp3", rate, write_xing="0") for rate in (44_100, 22_050)] * 4
    joined = decoded(b"".join(parts) + b"TAG" + "Café".encode("latin-1").ljust(125))
    assert len(joined) / RATE == pytest.approx(8, abs=0.5)


def test_a_gap_in_a_calls_recording_stays_as_silence_and_counts_as_length():
    source, file = io.BytesIO(encoded(tone(2), "webm", 48_000)), io.BytesIO()
    with av.open(source) as whole, av.open(file, "w", "webm") as gapped:
        stream = gapped.add_stream_from_template(whole.streams.audio[0])
        for packet in (each for each in whole.demux() if each.size):
            packet.pts = packet.dts = packet.pts + 5000 * (packet.pts > 1000)
            packet.stream = stream
            gapped.mux(packet)
    samples = decoded(file.getvalue())
    assert not samples[2 * RATE : 5 * RATE].any()
    assert_is_tone(samples[6 * RATE :], 1)
    assert "longer than 4 s" in refusal(file.getvalue(), 4)


def test_reads_give_the_same_samples_however_they_are_cut():
    whole, samples = decoded(file := wav(tone(2))), Samples(file, 60)
    for start, end in [(0, 10), (5, 9000), (5, 7), (20_000, 40_000)]:
        np.testing.assert_array_equal(samples.read(start, end), whole[start:end])


def test_a_recording_with_no_samples_is_empty():
    assert len(decoded(wav(tone(0)))) == 0


def test_a_long_recording_is_refused_before_it_is_held():
    # These are 20 minutes, which would take 77 MB.
    file = wav(np.zeros(1_200_000), 1000)
    tracemalloc.start()
    try:
        assert "longer than 10 s" in refusal(file, 10)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    assert len(decoded(wav(tone(2)), 2)) == 2 * RATE
    assert "got 1 Hz" in refusal(wav(np.zeros(5000), 1))


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(wav(tone(1)))
    concat = "ffconcat version 1.0\nfile own.wav\n"
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nown.wav\n#EXT-X-ENDLIST\n"
    for playlist in (concat, hls):
        assert "expected a wav, mp3" in refusal(playlist.encode())


@pytest.mark.parametrize(
    ("kind", "options", "shows_its_end"),
    [
        ("mp3", {}, True),
        ("ogg", {}, True),
        ("webm", {}, True),
        ("mp3", {"write_xing": "0"}, False),
        ("webm", {"live": "1"}, False),
    ],
)
def test_a_file_that_has_lost_a_part_is_refused(kind, options, shows_its_end):
    file = encoded(tone(4), kind, 48_000, **options)
    third = len(file) // 3
    for filling in (bytes(third), np.random.default_rng(0).bytes(third)):
        assert "damaged" in refusal(file[:third] + filling + file[2 * third :])
    if shows_its_end:
        assert "cut off" in refusal(file[:third])
        assert "damaged" in refusal(file[:third].ljust(len(file), b"\0"))
        assert_is_tone(decoded(file + b"TAG".ljust(128)), 4)
    else:
        assert len(decoded(file[:third])) > RATE


def test_an_mp4_file_that_claims_millions_of_packets_is_not_indexed():
    file = bytearray(encoded(tone(1), "m4a"))
    for box, at, value in [(b"stsz", 8, 1), (b"stsz", 12, 10**7), (b"stts", 12, 10**7 - 1)]:
        start = file.find(box) + at
        file[start : start + 4] = value.to_bytes(4, "big")
    assert "none of its audio can be found" in refusal(bytes(file))


def test_a_file_that_cannot_be_used_says_why():
    whole = {kind: encoded(tone(4), kind) for kind in ("wav", "flac", "m4a")}
    flac, noise = whole["flac"], np.random.default_rng(0).bytes
    assert refusal(b"") == "the file is empty"
    assert "another format" in refusal(encoded(tone(1), "aiff", codec="pcm_s16be"))
    assert "base64" in refusal(base64.b64encode(whole["wav"]))
    for file in whole.values():
        assert "cut off" in refusal(file[: len(file) // 2])
    assert "cut off" in refusal(flac[:9000] + noise(len(flac) - 9000))
    assert "missing" in refusal(flac[: len(flac) // 2] + flac[-len(flac) // 4 :])
    m4a = whole["m4a"]
    assert "damaged at" in refusal(m4a[:3000] + noise(6000) + m4a[9000:])
    assert "not numbers" in refusal(encoded(tone(1) * np.nan, "wav", codec="pcm_f32le"))
