"""Shows what an action would do, and does it only once the user has agreed to exactly that."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from batchline.core.errors import BatchlineError
from registry.admin.forms import PageForm
from registry.admin.pages import render
from registry.releases.history import MAX_REASON


class Consequences:
    """The sentences that a page shows above its button, in parts/consequences.html.

    The form sends back their digest, so a page that was left open agrees to nothing new.
    """

    def __init__(self, lines: Sequence[str]) -> None:
        self.lines = lines
        self.digest = hashlib.sha256("\n".join(lines).encode()).hexdigest() if lines else ""

    def agreed(self, form: forms.Form) -> bool:
        """Return whether the form is valid and its page showed these. If not, the form says so."""
        if form.is_valid() and form.data.get("agreed", "") != self.digest:
            form.add_error(
                None,
                "Nothing was done, because this would do something other than the page said. "
                "Read what it would do now, and press the button again.",
            )
        return form.is_valid()


class ReasonForm(PageForm):
    """Asks why, for the history."""

    reason = forms.CharField(
        required=False,
        max_length=MAX_REASON,
        widget=forms.TextInput({"autofocus": True, "autocomplete": "off"}),
        help_text="Optional, for the history.",
    )


def confirm(
    request: HttpRequest,
    title: str,
    button: str,
    *,
    consequences: Callable[[], Sequence[str]],
    act: Callable[..., str | None],
    back: str,
    form_class: Callable[[Any], PageForm] = ReasonForm,
    danger: bool = False,
    **context: Any,
) -> HttpResponse:
    """Serve the confirmation page of one action. The caller has checked the permission.

    `act` gets the form's fields, and may return the address to go to in place of `back`. If
    `consequences` raises, the action is impossible, and the page at `back` says why.
    """
    try:
        shown = Consequences(consequences())
    except BatchlineError as error:
        messages.error(request, str(error))
        return redirect(back)
    form = form_class(request.POST if request.method == "POST" else None)
    if shown.agreed(form):
        try:
            return redirect(act(**form.cleaned_data) or back)
        except BatchlineError as error:
            form.refuse(error)
    context |= {"form": form, "consequences": shown, "button": button, "danger": danger}
    return render(request, "admin/registry/confirm.html", title, back=back, **context)
