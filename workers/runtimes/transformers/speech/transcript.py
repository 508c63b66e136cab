"""Takes one recording through the model, a window at a time."""

import zlib

import numpy as np

from batchline.core.data.generation import Piece
from batchline.core.data.tensors import Array
from batchline.core.data.transcription import Recording, Segment, Window
from workers.runtimes.transformers.speech.choosing import Attempt, split_phrases
from workers.runtimes.transformers.speech.network import Network
from workers.runtimes.transformers.speech.spectrogram import Spectrogram
from workers.runtimes.transformers.speech.vocabulary import Vocabulary, language_name

# These are Whisper's own thresholds. A text that compresses better than this repeats itself.
_REPETITIVE = 2.4
_UNSURE_LOGPROB = -1.0
_NO_SPEECH = 0.6
# A text that repeats itself is tried again at each of these temperatures.
_RETRIES = (0.2, 0.5, 0.8)
# A rest of fewer frames holds no word, and the model would make one up.
_FEWEST_FRAMES = 10


class Transcript:
    """A recording that is being transcribed. Each window that ends adds a piece to `pieces`.

    It goes on from the pieces that are there already. A window is heard without the text before
    it, so that one mistake does not spread.
    """

    def __init__(
        self,
        recording: Recording,
        pieces: list[Piece],
        spectrogram: Spectrogram,
        network: Network,
        vocabulary: Vocabulary,
    ) -> None:
        self.spectrogram = spectrogram
        # The row of the cache that its window has, and the pass over that window.
        self.row: int | None = None
        self.attempt: Attempt
        self._pieces, self._network, self._vocabulary = pieces, network, vocabulary
        self._temperature = recording.temperature
        self._prompt = vocabulary.prompt(recording.prompt)
        last = pieces[-1].window if pieces else None
        self._seek = last.next_seek if last else 0
        self._language = last.language if last else recording.language
        self._earlier: list[Attempt] = []

    @property
    def frames_left(self) -> int:
        return self.spectrogram.frames - self._seek

    def begin_window(self, row: int) -> None:
        """Start on the next window in this row of the cache. One with no speech may end at once."""
        vocabulary = self._vocabulary
        window = self.spectrogram.window(self._seek) if self.frames_left else None
        if window is None:
            self._end_window([], self._frames)
            return
        self._network.encode(row, window)
        self._spoken = self._language
        if not self._spoken:
            (logits,) = self._network.start(row, [vocabulary.start], [0])
            self._spoken = max(vocabulary.languages, key=lambda c: logits[vocabulary.languages[c]])
        self._earlier = []
        self._begin_attempt(row, self._temperature)

    def extend(self, logits: Array) -> None:
        """Add the window's next token, given the logits after its last one."""
        assert self.row is not None
        attempt = self.attempt
        attempt.extend(logits)
        if not attempt.ended:
            return
        unsure_retry = self._earlier and attempt.avg_logprob < _UNSURE_LOGPROB
        if self._temperature or not (self._compression(attempt) > _REPETITIVE or unsure_retry):
            self._accept(attempt)
        elif len(self._earlier) < len(_RETRIES):
            self._begin_attempt(self.row, _RETRIES[len(self._earlier)])
            self._earlier.append(attempt)
        else:
            # People do repeat themselves.
            self._accept(self._earlier[0])

    @property
    def _frames(self) -> int:
        return min(self.frames_left, self.spectrogram.width)

    def _begin_attempt(self, row: int, temperature: float) -> None:
        vocabulary = self._vocabulary
        tokens = [*self._prompt, *vocabulary.task(self._spoken)]
        first, last = self._network.start(row, tokens, [len(self._prompt), -1])
        odds = np.exp(first - first.max())
        self._no_speech = float(odds[vocabulary.no_speech] / odds.sum())
        # A caller who asks for no randomness gets the same text each time.
        random = np.random.default_rng(None if self._temperature else self._seek)
        attempt = Attempt(vocabulary.rules, len(tokens), temperature, random)
        attempt.extend(last)
        self.row, self.attempt = row, attempt

    def _compression(self, attempt: Attempt) -> float:
        text = self._vocabulary.text(attempt.tokens).strip().encode()
        return len(text) / len(zlib.compress(text))

    def _accept(self, attempt: Attempt) -> None:
        if self._no_speech > _NO_SPEECH and attempt.avg_logprob < _UNSURE_LOGPROB:
            self._end_window([], self._frames)
            return
        vocabulary, seek, duration = self._vocabulary, self._seek, self.spectrogram.seconds
        phrases, covered = split_phrases(attempt.tokens, vocabulary.rules.first_time, self._frames)
        scores = attempt.avg_logprob, self._compression(attempt), self._no_speech
        segments = []
        for start, end, tokens in phrases:
            if (text := vocabulary.text(tokens)).strip():
                times = min((seek + start) / 100, duration), min((seek + end) / 100, duration)
                segments.append(Segment(seek, *times, text, tokens, attempt.temperature, *scores))
        if segments:
            self._language = self._spoken
        self._end_window(segments, covered)

    def _end_window(self, segments: list[Segment], frames: int) -> None:
        self.row = None
        self._seek += frames
        text = "".join(segment.text for segment in segments).rstrip()
        language, duration = self._language, self.spectrogram.seconds
        self._pieces.append(
            Piece(
                text if any(piece.text for piece in self._pieces) else text.lstrip(),
                "eos_token" if self.frames_left < _FEWEST_FRAMES else None,
                window=Window(segments, self._seek, language, language_name(language), duration),
            )
        )
