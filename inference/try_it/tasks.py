"""Gives chatting and reranking a form of their own, in place of a field for each input."""

from django import forms

from batchline.core.data.generation import generates, takes
from batchline.core.data.reranking import reranks
from batchline.core.data.signature import Signature
from batchline.core.errors import InvalidInput
from inference.try_it.drawing import Figure, Values, ranking
from inference.try_it.form import FormItem, TryForm, decode_json, text_box, text_field


class ChatForm(TryForm):
    """A form for the next message of a chat. The page sends the earlier turns back as `turns`."""

    task = "Chat"
    verb = "Send"

    def add_inputs(self) -> None:
        hint = "Optional. It tells the model how to answer."
        self.fields["input-system"] = text_field("System prompt", "system", text_box(2), "", hint)
        self.fields["input-message"] = _required("Message", "messages", 3, "")

    def read_inputs(self) -> FormItem:
        system, message = self.typed("input-system"), self.typed("input-message")
        if not message.strip():
            raise InvalidInput("type a message", "messages")
        first = [["system", system]] if system.strip() else []
        return FormItem({"messages": [*first, *self._earlier(), ["user", message]]})

    def turns(self, outputs: Values | None) -> Values:
        earlier = self._earlier()
        shown = [*earlier, ["user", self.typed("input-message")]]
        # A message that gets no answer is not kept, so that it can be sent again.
        kept = [*shown, ["assistant", outputs["text"]]] if outputs else earlier
        return {"shown": shown, "kept": kept}

    def _earlier(self) -> list[list[str]]:
        turns = decode_json(self.typed("turns") or "[]", "messages", list[tuple[str, str]])
        return [list(turn) for turn in turns]


class RerankForm(TryForm):
    """A form for a query and its documents, which become one item each."""

    task = "Rerank"

    def add_inputs(self) -> None:
        self.fields["input-query"] = _required("Query", "query", 2, "")
        self.fields["input-documents"] = _required("Documents", "text", 8, "One on each line.")

    def read_inputs(self) -> FormItem:
        lines = self.typed("input-documents").split("\n")
        query = self.typed("input-query")
        items = [{"query": query, "text": line} for line in lines if line.strip()]
        if not items:
            raise InvalidInput("type at least one document", "text")
        return FormItem(items[0], others=items[1:])

    def figures(self, signature: Signature, typed: FormItem, outputs: list[Values]) -> list[Figure]:
        texts = [inputs["text"] for inputs in typed.all_inputs]
        return [ranking(texts, [each["score"] for each in outputs])]


def task_form(signature: Signature) -> type[TryForm]:
    """Return the form for what this signature is used for, or the general one."""
    if generates(signature) and takes(signature, "messages"):
        return ChatForm
    return RerankForm if reranks(signature) else TryForm


def _required(label: str, path: str, rows: int, hint: str) -> forms.Field:
    field = text_field(label, path, text_box(rows), "", hint)
    field.required = True
    return field
