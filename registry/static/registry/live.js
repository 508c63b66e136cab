"use strict";

// Keeps a page up to date. htmx fetches it again and morphs #content into the reply, so whatever
// has not changed keeps its scroll, selection and focus. This file says when that happens, keeps it
// from changing what a form does, and tells the user when it fails.
(() => {
  const content = () => document.getElementById("content");
  const poller = document.getElementById("live");
  const banner = document.getElementById("stale");
  const outdatedNote = document.getElementById("outdated").content.firstElementChild;
  const SUBMIT = "[type=submit], button:not([type])";
  const TOKEN = "[name=csrfmiddlewaretoken]";

  // When to refresh

  let updatedAt = Date.now();
  let askedAt = updatedAt;
  let failing = false;

  // A page that is only a form shows nothing that changes, and Django's own lists are wired by scripts.
  const isLive = () =>
    content().matches(":has(> .live):has(.panel:not(form, form *), #changelist):not(:has(.actions))");

  function pause() {
    const waiting = !failing && content().querySelector(".badge:is(.pending, .running)");
    // A slow server is asked less often.
    return Math.min(Math.max(waiting ? 900 : 4900, 4 * (updatedAt - askedAt)), 15_000);
  }

  poller.addEventListener("htmx:config:request", (event) => {
    const { request, sourceEvent } = event.detail.ctx;
    const onTimer = sourceEvent.type === "every";
    if (document.hidden || !isLive()) return event.preventDefault();
    request.action = location.pathname + location.search;
    if (onTimer && !failing && Date.now() - updatedAt > 25_000) showStale("slow");
    if (onTimer && Date.now() - askedAt < pause()) event.preventDefault();
  });

  let asking = null;

  poller.addEventListener("htmx:before:request", ({ detail }) => {
    askedAt = Date.now();
    asking = detail.ctx;
  });

  function markUpdated() {
    updatedAt = Date.now();
    failing = false;
    banner.hidden = true;
  }

  // forms.js has put another page in this one's place, so a reply that is on its way is of no use.
  document.addEventListener("page-replaced", () => {
    asking = null;
    askedAt = Date.now();
    markUpdated();
  });

  // Saying that it failed

  function showStale(cause) {
    const since = new Date(updatedAt).toISOString().slice(0, 19).replace("T", " ");
    const time = banner.querySelector("time");
    if (time.textContent !== since) time.textContent = since;
    for (const part of banner.querySelectorAll("[data-cause]")) part.hidden = part.dataset.cause !== cause;
    banner.hidden = false;
  }

  function fail(cause) {
    failing = true;
    showStale(cause);
  }

  poller.addEventListener("htmx:error", ({ detail }) => detail.ctx === asking && fail("unreachable"));

  poller.addEventListener("htmx:after:request", (event) => {
    const { ok, redirected, status, url } = event.detail.ctx.response.raw;
    if (event.detail.ctx !== asking) return event.preventDefault();
    if (ok && !redirected) return;
    event.preventDefault();
    if (redirected) fail(new URL(url).pathname === banner.querySelector("a").pathname ? "logged-out" : "gone");
    else fail({ 403: "forbidden", 404: "gone" }[status] ?? "error");
  });

  // Keeping what the user is doing

  const formsIn = (root) => [...root.querySelectorAll("form")].filter((form) => form.querySelector(SUBMIT));
  const fieldsOf = (form) => [...form.querySelectorAll("input, select, textarea")];
  const byId = (root, id) => root.querySelector(`#${CSS.escape(id)}`);

  // Gives panels and forms ids, so that htmx never morphs one into another.
  function identify(root) {
    const counts = new Map();
    const name = (element, key) => {
      counts.set(key, (counts.get(key) ?? 0) + 1);
      if (!element.hasAttribute("id")) element.setAttribute("id", `~${encodeURI(key)}-${counts.get(key)}`);
    };
    for (const panel of root.querySelectorAll(".panel")) {
      name(panel, panel.querySelector("h2, summary")?.firstChild?.textContent.trim() ?? "panel");
    }
    for (const form of formsIn(root)) {
      name(form, form.parentElement.closest("[id]").id + (form.getAttribute("action") ?? "").split("?")[0]);
    }
  }

  const defaultOption = (select) => select.querySelector("option[selected]") ?? select.options[0];

  function isEdited(field) {
    if (field.type === "select-one") return field.value !== (defaultOption(field)?.value ?? "");
    if (field.options) return [...field.options].some((option) => option.selected !== option.defaultSelected);
    return field.matches("[type=checkbox], [type=radio]")
      ? field.checked !== field.defaultChecked
      : field.value !== field.defaultValue;
  }

  const wasRefused = (form) => form.querySelector(".errorlist, .wrong, [role=alert]");
  const isInUse = (form) => wasRefused(form) || fieldsOf(form).some(isEdited);
  const takesText = (form) => form.querySelector("textarea, input:not([type=hidden], [type=submit])");

  const labelsOf = (form) =>
    [...form.querySelectorAll(`${SUBMIT}, a.button`)].map((button) => button.textContent || button.value).join();

  // What the form would send as it came from the server, apart from its menus.
  function effectOf(form) {
    const fields = form.querySelectorAll(`:is(input, textarea, button):not(${TOKEN}, [data-random])`);
    const sent = [...fields].map((f) => [f.name, f.defaultValue ?? f.value, f.defaultChecked, f.getAttribute("formaction")]);
    return JSON.stringify([form.getAttribute("action"), sent]);
  }

  // Copies the form's choices and random values to its successor. Returns false if one is not on offer.
  function carryOver(form, fresh) {
    return [...form.querySelectorAll("select, [data-random]")].every((field) => {
      const twin = fieldsOf(fresh).find(({ name }) => name === field.name);
      const options = [...(twin?.options ?? [])];
      if (!twin || (field.options && !options.some(({ value }) => value === field.value))) return false;
      if (!field.options) twin.defaultValue = field.value;
      for (const option of options) option.defaultSelected = option.value === field.value;
      return true;
    });
  }

  // What a form does may change only if the user cannot be misled. It must be untouched, and be out
  // of sight, or lead to a page and no further, or be a button whose label changes too.
  function mayChange(form, fresh) {
    const relabelled = fresh && !takesText(form) && labelsOf(form) !== labelsOf(fresh);
    return !fresh || relabelled || !form.checkVisibility() || form.getAttribute("method") !== "post";
  }

  // Leaves a form that may not change as it is, with a note if the server now sends another.
  function protect(form, page) {
    const id = form.getAttribute("id");
    const fresh = byId(page, id);
    const inUse = isInUse(form);
    // The menus of a form that chooses what its own page shows must agree with the page.
    const choosesPage = !form.hasAttribute("action") && form.getAttribute("method") !== "post";
    const same = fresh && effectOf(form) === effectOf(fresh) && (choosesPage || carryOver(form, fresh));
    const outdated = !same && (inUse || !mayChange(form, fresh));
    const note = form.querySelector(".outdated");
    if (!outdated) note?.remove();
    else if (!note && !wasRefused(form)) form.prepend(outdatedNote.cloneNode(true));
    form.toggleAttribute("hx-morph-skip", inUse || outdated);
    if (!fresh && inUse) {
      const panel = Object.assign(document.createElement("section"), { className: "panel", id: `${id}-kept` });
      panel.append(form.cloneNode());
      page.append(panel);
    }
  }

  let pointer = [-1, -1];
  document.addEventListener("pointermove", ({ clientX, clientY }) => (pointer = [clientX, clientY]));

  const buttonsAtHand = () =>
    [document.elementFromPoint(...pointer), document.activeElement].map((element) => element?.closest(SUBMIT));
  const meaningOf = (button) => button?.form && button.value + button.textContent + effectOf(button.form);

  // Each of these notes something before the swap, and returns what to do after it.

  // A click that was meant for one button must not land on another that has just taken its place.
  function guardButtons() {
    const before = buttonsAtHand().map(meaningOf);
    return () =>
      buttonsAtHand().forEach((button, at) => {
        if (!button || button.disabled || meaningOf(button) === before[at]) return;
        button.disabled = true;
        setTimeout(() => (button.disabled = false), 800);
      });
  }

  // A selection loses an end that lies in a text which changes.
  function keepSelection() {
    const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = getSelection();
    const end = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
    return () => {
      if (isCollapsed || !anchorNode.isConnected || !focusNode.isConnected) return;
      getSelection().setBaseAndExtent(...end(anchorNode, anchorOffset), ...end(focusNode, focusOffset));
    };
  }

  let afterSwap = [];

  poller.addEventListener("htmx:before:swap", (event) => {
    const page = event.detail.tasks[0]?.fragment.firstElementChild;
    if (!page) fail("error");
    // A press ends where it began, and a form that is being sent is not outdated by its own effect.
    // The next refresh brings what this one would have.
    if (!page || content().querySelector(":active, form[aria-busy=true]")) return event.preventDefault();
    afterSwap = [guardButtons(), keepSelection()];
    identify(content());
    identify(page);
    for (const form of formsIn(content())) protect(form, page);
    // Why a form was refused stays in sight, even where the form itself is gone.
    const refusal = content().querySelector("#refusal");
    if (refusal && !byId(page, "refusal") && !formsIn(content()).includes(refusal.closest("form"))) {
      page.querySelector(":scope > :is(h1, .heading)")?.after(refusal.cloneNode(true));
    }
    for (const field of page.querySelectorAll("[autofocus]")) field.autofocus = false;
    // Logging in again changes the token, and the forms that were kept need the new one.
    const token = event.detail.ctx.text.match(/name="csrfmiddlewaretoken" value="(\w+)"/)[1];
    for (const field of document.querySelectorAll(TOKEN)) field.value = token;
  });

  poller.addEventListener("htmx:after:swap", () => {
    for (const step of afterSwap) step();
    markUpdated();
  });
})();
