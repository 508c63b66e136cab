import io
from importlib import metadata

import numpy as np
import pandas
import pytest

from batchline.core.config.options import to_data
from batchline.core.data.checks import check_rows
from batchline.core.errors import InvalidConfig
from tests.support.inspected import loaded
from tests.support.speech import wav
from workers.environments.plan import make_plan

pytestmark = pytest.mark.heavy
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tiny = pytest.importorskip("tests.support.tiny_transformers")
nn = torch.nn

ROWS = np.random.default_rng(0).normal(size=(5, 3))
TEXTS = ["A fine film.", "Où est-il? I hated every minute."]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.head = nn.Embedding(5, 3), nn.Linear(3, 1)
        self.mix = nn.TransformerEncoderLayer(3, 1, 4, batch_first=True)

    def forward(self, user, unused=None, features=None):
        hidden = self.mix(torch.stack([self.users(user), features], dim=1)).mean(dim=1)
        return {"score": self.head(hidden)[:, 0], "hidden": [hidden], "loss": None}


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("trust_code", "file"),
    [pytest.param(False, "model.onnx", marks=pytest.mark.small), (True, "model.pt2")],
)
def test_a_module_is_served_as_in_evaluation_and_left_as_it_was(save, trust_code, file):
    model, frame = network(), pandas.DataFrame(ROWS, columns=["a", "b", "c"])
    model[1].eval()
    modes = [part.training for part in model.modules()]
    saved = save(model, frame, trust_code)
    expected = network().eval()(torch.tensor(ROWS).float()).detach()
    version = saved.assert_serves(frame, output_0=expected)
    assert [part.training for part in model.modules()] == modes
    assert list(saved.files) == [file]
    assert [(s.name, s.columns) for s in version.version.signature.inputs] == [
        ("input", ("a", "b", "c"))
    ]
    assert version.inspection.runs_alone == ""
    assert saved.files == save(network(), frame[2:3], trust_code).files
    # The installed release has a local label, such as +cpu.
    release = metadata.version("torch").partition("+")[0]
    assert saved.config.environment.requirements == (f"torch=={release}",) * trust_code
    assert make_plan(saved.config, saved.folder, trust_code, "cpu", {}).unmet == ()


@pytest.mark.parametrize("trust_code", [False, True])
def test_a_modules_arguments_and_results_keep_their_names(save, trust_code):
    model = Recommender().eval()
    example = {"user": torch.arange(5), "features": torch.tensor(ROWS).float()}
    with torch.no_grad():
        result = model(**example)
    expected = {"score": result["score"], "hidden.0": result["hidden"][0]}
    save(model, example, trust_code).assert_serves(example, **expected)


@pytest.mark.parametrize(
    ("model", "example", "problem"),
    [
        (network(), None, "example: a torch module is saved by running it"),
        (network(), ROWS[:, :2], "example: the module fails on it: RuntimeError: mat1 and mat2"),
        (network(), ["a", "b"], "example: input is not an array of numbers"),
        (nn.LazyLinear(2), ROWS, "has no weights yet"),
        (Branching(), ROWS, "torch.export cannot record the module"),
        (torch.zeros(2), ROWS, "cannot register a Tensor"),
    ],
)
def test_a_module_that_cannot_be_saved_is_refused(save, model, example, problem):
    with pytest.raises(InvalidConfig, match=problem):
        save(model, example)


def test_a_pipeline_from_the_hub_gives_its_own_scores(save):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipeline = transformers.pipeline("text-classification", name)
    found = pipeline(TEXTS, top_k=None)
    saved = save(pipeline, TEXTS)
    saved.assert_serves(TEXTS, labels=[[entry["label"] for entry in row] for row in found])
    assert saved.packages == {"tokenizers", "torch", "transformers"}
    assert make_plan(saved.config, saved.folder, False, "cpu", {}).unmet == ()


def test_a_model_comes_with_the_tokenizer_of_its_folder_or_one_beside_it(save, tmp_path):
    folder = tiny.tiny_bert(tmp_path / "bert")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).train()
    saved = save(model, TEXTS)
    saved.assert_serves(pandas.DataFrame({"id": [1, 2], "text": TEXTS}))
    assert model.training
    assert saved.files == save(model, TEXTS).files
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["film"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.raises(InvalidConfig, match=r"vocabulary has changed.*\(model, tokenizer\)"):
        save(model, TEXTS)
    save((model, tokenizer), TEXTS).assert_serves(TEXTS)
    with pytest.raises(InvalidConfig, match=r"register the pair \(model, tokenizer\)"):
        save(type(model)(transformers.BertConfig(num_hidden_layers=0, vocab_size=3)))


def test_an_image_model_takes_images(save, tmp_path):
    from PIL import Image

    pipeline = transformers.pipeline("image-classification", str(tiny.tiny_vit(tmp_path / "vit")))
    images = [Image.open(io.BytesIO(tiny.noise_png(side, 50))) for side in (40, 60)]
    labels = [[entry["label"] for entry in row] for row in pipeline(images)]
    save(pipeline, images).assert_serves(images, labels=labels)


def test_a_module_in_half_precision_is_served_in_full(save):
    model = network().bfloat16()
    expected = network().bfloat16().float().eval()(torch.tensor(ROWS).float()).detach()
    save(model, ROWS).assert_serves(ROWS, output_0=expected)
    assert model[0].weight.dtype == torch.bfloat16


def test_a_language_model_takes_prompts(save):
    pipeline = transformers.pipeline("text-generation", "distilbert/distilgpt2")
    (found,) = pipeline(TEXTS[0], do_sample=False, max_new_tokens=5, return_full_text=False)
    saved = save(pipeline, TEXTS)
    assert saved.model.inputs(TEXTS)["prompt"].tolist() == TEXTS
    version = loaded(saved.folder, to_data(saved.config), trusted=False)
    items = check_rows(version.version.signature, [{"prompt": TEXTS[0]}], [{"max_new_tokens": 5}])
    (row,) = version.executor().run(items.blocks).rows()
    assert row["text"] == found["generated_text"]


def test_a_speech_pipeline_takes_recordings(save, tmp_path):
    (path := tmp_path / "quiet.wav").write_bytes(wav(np.zeros(8000)))
    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    save(pipeline, [path]).assert_serves([path], duration=[0.5])


def test_a_pipeline_with_steps_of_its_own_is_refused(save, tmp_path):
    folder = tiny.tiny_bert(tmp_path / "bert")
    with pytest.raises(InvalidConfig, match="cannot register a ZeroShotClassificationPipeline"):
        save(transformers.pipeline("zero-shot-classification", str(folder)))


def test_a_sentence_model_and_a_cross_encoder_from_the_hub(save):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", truncate_dim=32)
    expected = model.encode(TEXTS)
    saved = save(model.train(), TEXTS)
    saved.assert_serves(TEXTS, embedding=expected)
    assert model.training
    assert saved.files == save(model, TEXTS).files
    ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [("Was it good?", text) for text in TEXTS]
    save(ranker, pairs).assert_serves(pairs, score=ranker.predict(pairs))
