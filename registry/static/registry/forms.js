"use strict";

// Sends the admin's forms without leaving the page, so that nothing typed or chosen is lost when the
// server refuses one or does not answer. registry/admin/form_posts.py is the other end.
(() => {
  const probeUrl = document.currentScript.dataset.probe;
  // Django's own script must see the replies to these.
  const LEFT_TO_THE_BROWSER = "#login-form, #sso-form, #changelist-form, .popup form";
  const TEXT = "textarea, input:not([type=hidden], [type=checkbox], [type=radio], [type=submit])";
  const KEPT = "What you typed is still here.";

  const main = () => document.querySelector("main");
  const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const parsePage = (html) => new DOMParser().parseFromString(html, "text/html");
  const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
  // By attribute, since a field named "action" or "method" hides the form's property.
  const posts = (form) => form.getAttribute("method") === "post";
  const formKey = (form) => `${posts(form)} ${(form.getAttribute("action") ?? "").split("?")[0]}`;

  // The server acts once on the same fields under one id, however often they are sent. A form that a
  // refresh takes away and brings back has another id, since pressing it then is meant anew.
  let ids = new WeakMap();
  let sending = null;
  let choosing = null;
  let lastPressed = null;

  // The bar at the bottom of the window

  function say(role, ...parts) {
    document.getElementById("form-status")?.remove();
    if (!role) return;
    const bar = element("div", { id: "form-status", role });
    bar.append(...parts);
    document.body.append(bar);
  }

  const button = (textContent, onclick) => element("button", { type: "button", className: "plain", textContent, onclick });

  function fail(textContent, ...more) {
    say("alert", element("span", { textContent }), ...more, button("Close", () => say(null)));
  }

  function showProgress(request) {
    const [bar, note] = [element("progress", { ariaLabel: "Upload" }), element("span", { textContent: "Uploading…" })];
    const stop = button("Stop", () => request.abort());
    const megabytes = (bytes) => (bytes / 2 ** 20).toLocaleString("en", { maximumFractionDigits: 1 });
    request.upload.onprogress = ({ loaded, total }) => {
      bar.value = loaded / total;
      note.textContent = loaded < total ? `${megabytes(loaded)} of ${megabytes(total)} MB` : "Storing…";
      stop.hidden = loaded === total;
    };
    say("status", bar, note, stop);
  }

  // A script that sends a form by itself passes its XMLHttpRequest in this event, before sending.
  document.addEventListener("uploading", ({ detail: request }) => {
    showProgress(request);
    request.upload.onloadend = () => say(null);
  });

  // A server that refuses a large body early closes the connection, which hides the cause.
  async function explain(request, form, files) {
    for (const file of files) {
      const readable = await file.slice(0, 1).arrayBuffer().catch(() => null);
      if (!readable) return fail(`${file.name} has changed or moved since you chose it. Choose it again.`);
    }
    const options = { method: "HEAD", redirect: "manual", cache: "no-store", signal: AbortSignal.timeout(10_000) };
    const probe = await fetch(probeUrl, options).catch(() => null);
    if (probe?.type === "opaqueredirect") {
      const link = element("a", { href: new URL("..", new URL(probeUrl, location)), target: "_blank", textContent: "Log in" });
      return fail(`You were logged out, so nothing was saved. ${KEPT} Log in in a new tab, then press the button again.`, link);
    }
    const type = request.getResponseHeader("Content-Type") ?? "";
    if (type.startsWith("application/json")) return fail(`Nothing was saved: ${JSON.parse(request.responseText).error.message}`);
    if (request.status === 409) {
      ids.delete(form);
      return fail(`${request.responseText} Look in another tab before you press the button again.`);
    }
    const tooLarge = files.length ? "; the upload may be larger than it allows" : "";
    const cause = {
      0: probe ? `The connection closed before the server answered${tooLarge}.` : "The server cannot be reached.",
      403: "You may not do this, or no longer may.",
      404: "What this page is about no longer exists.",
    }[request.status] ?? (type.startsWith("text/plain") ? request.responseText : `The server failed, with the status ${request.status}.`);
    fail(`${cause} ${KEPT}${request.status === 0 || request.status >= 500 ? " Press the button to try again." : ""}`);
  }

  // Taking over the page that the server sent

  function keepTyped(from, to) {
    for (const old of from.elements) {
      const fresh = old.name && to.elements.namedItem(old.name);
      if (!fresh || fresh.type !== old.type) continue;
      if (old.type === "file") fresh.files = old.files;
      // Not a tick: it may have agreed to something that the new page no longer shows.
      else if (old.matches(TEXT) && old.value !== old.defaultValue) {
        fresh.value = old.value;
        // The text was typed over what the old page showed.
        if (from.elements._seen && to.elements._seen) to.elements._seen.value = from.elements._seen.value;
      }
    }
  }

  function postForms(root) {
    const forms = [...root.querySelectorAll("form")].filter(posts);
    const keys = forms.map(formKey);
    return forms.map((form, at) => [`${keys[at]} ${keys.slice(0, at).filter((key) => key === keys[at]).length}`, form]);
  }

  // The forms of the pages that were replaced, since the next page but one may have them again.
  const earlierForms = new Map();

  function replacePage(page) {
    const [old, fresh] = [main(), document.adoptNode(page.querySelector("main"))];
    for (const [key, form] of postForms(old)) earlierForms.set(key, form);
    for (const [key, form] of postForms(fresh)) if (earlierForms.has(key)) keepTyped(earlierForms.get(key), form);
    const opened = new Set([...old.querySelectorAll("details[open] > summary")].map((summary) => summary.textContent));
    for (const panel of fresh.querySelectorAll("details")) panel.open ||= opened.has(panel.firstElementChild.textContent);
    old.replaceWith(fresh);
    document.querySelector(".breadcrumbs")?.replaceWith(page.querySelector(".breadcrumbs") ?? "");
    document.title = page.title;
    revealErrors();
    // Django's pickers of groups and dates set themselves up on this event.
    window.dispatchEvent(new Event("load"));
    document.dispatchEvent(new Event("page-replaced"));
  }

  function revealErrors() {
    for (const panel of document.querySelectorAll("details:has(.wrong, [role=alert])")) panel.open = true;
  }

  function focusOnErrors() {
    const notice = main().querySelector("form [role=alert], .errornote, [role=alert]") ?? main();
    const field = main().querySelector(":is(.wrong, .errors) :is(input, select, textarea), [name=_go_ahead]");
    notice.tabIndex = -1;
    notice === main() ? scrollTo(0, 0) : notice.scrollIntoView({ block: "center" });
    (field ?? notice).focus();
  }

  // Sending

  function send(form, pressed) {
    const data = new FormData(form, pressed);
    const files = [...data.values()].filter((value) => value instanceof File && value.name);
    // A new log-in changes the token.
    data.set("csrfmiddlewaretoken", document.cookie.match(/(?:^|; )(?:batchline_)?csrftoken=(\w+)/)?.[1] ?? "");
    if (!ids.has(form)) ids.set(form, newId());
    data.set("_page", ids.get(form));
    const request = (sending = new XMLHttpRequest());
    const url = new URL(pressed?.getAttribute("formaction") ?? form.getAttribute("action") ?? "", location);
    files.length ? showProgress(request) : say(null);
    form.ariaBusy = "true";
    lastPressed = pressed && { form: formKey(form), name: pressed.name, value: pressed.value };
    if (files.length) addEventListener("beforeunload", askBeforeLeaving);

    let stopped = false;
    request.onabort = () => (stopped = true);
    request.onloadend = async () => {
      removeEventListener("beforeunload", askBeforeLeaving);
      // The only redirect that reaches this script is to the log-in page.
      const answered = request.status === 200 && new URL(request.responseURL).pathname === url.pathname;
      if (answered && request.getResponseHeader("Content-Type") === "application/json") {
        // The form stays busy until the next page is here.
        const next = new URL(JSON.parse(request.responseText).location, url);
        const samePage = next.pathname + next.search === location.pathname + location.search;
        location.assign(next);
        // A browser only scrolls to a fragment of the page that it shows.
        if (samePage && next.hash) location.reload();
        return;
      }
      try {
        const page = answered && parsePage(request.responseText);
        if (page && page.querySelector("main")) {
          say(null);
          if (url.pathname + url.search !== location.pathname + location.search) {
            history.pushState(null, "", url);
            addEventListener("popstate", () => location.reload());
          }
          replacePage(page);
          focusOnErrors();
        } else if (stopped) fail(`The upload was stopped. ${KEPT}`);
        else await explain(request, form, files);
      } finally {
        settle();
      }
    };
    request.open("POST", url);
    request.setRequestHeader("X-Sent-By", "forms.js");
    request.send(form.getAttribute("enctype") ? data : new URLSearchParams(data));
  }

  const askBeforeLeaving = (event) => event.preventDefault();

  function settle() {
    sending = null;
    for (const form of main()?.querySelectorAll("form") ?? []) {
      form.ariaBusy = null;
      const chosen = pressedIn(form);
      if (!chosen || !form.querySelector("input[type=text]")) continue;
      // The button that Enter presses looks it.
      for (const other of form.querySelectorAll("[type=submit].default")) other.classList.replace("default", "secondary");
      chosen.classList.remove("secondary");
      chosen.classList.add("default");
    }
  }

  function pressedIn(form) {
    if (formKey(form) !== lastPressed?.form) return null;
    return [...form.querySelectorAll("[type=submit]")].find(({ name, value }) => name === lastPressed.name && value === lastPressed.value);
  }

  // A browser sends a half-filled date or number as if the field were empty.
  function refusesHalfFilled(form) {
    for (const note of form.querySelectorAll(".half-filled")) note.remove();
    const fields = [...form.elements].filter((field) => field.validity?.badInput);
    for (const field of fields) {
      const what = { number: "a number", date: "the whole date", time: "the whole time" }[field.type] ?? "both the date and the time";
      const note = element("ul", { className: "errorlist half-filled", role: "alert" });
      note.append(element("li", { textContent: `Fill in ${what}, or clear every part of it.` }));
      field.after(note);
    }
    revealErrors();
    fields[0]?.focus();
    return fields.length > 0;
  }

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (event.defaultPrevented || !form.closest("main") || form.matches(LEFT_TO_THE_BROWSER)) return;
    if (sending || choosing || refusesHalfFilled(form)) return event.preventDefault();
    if (!posts(form)) return;
    event.preventDefault();
    send(form, event.submitter);
  });

  // Enter repeats the button that was last pressed, where a browser would press the form's first.
  document.addEventListener("keydown", (event) => {
    const field = event.target;
    if (event.key !== "Enter" || event.isComposing || event.defaultPrevented) return;
    if (!field.matches("form :is(select, input):not([type=submit], [type=button], [type=file])")) return;
    const chosen = pressedIn(field.form);
    if (!chosen || chosen === field.form.querySelector("[type=submit]")) return;
    event.preventDefault();
    if (field.matches("input")) chosen.click();
  });

  // The second half of a double click must not press what the first half put under the pointer.
  document.addEventListener("click", (event) => {
    const onButton = event.target.closest("main :is(a.button, [type=submit])");
    if (onButton && (event.detail > 1 || choosing)) event.preventDefault();
  }, true);

  addEventListener("pageshow", ({ persisted }) => {
    if (persisted) {
      ids = new WeakMap();
      say(null);
      settle();
    }
    // Going back, a browser restores a menu's choice, and not the page that went with it.
    for (const form of document.querySelectorAll("main form")) if (choosesPage(form)) form.reset();
    for (const menu of document.querySelectorAll(CHOICE)) showOptions(menu);
  });

  // A menu that chooses what its own page shows takes effect at once, so no button acts on another.

  const choosesPage = (form) => form && !posts(form) && !form.hasAttribute("action") && form.querySelector("select");

  async function showChoice(menu) {
    choosing?.abort();
    const mine = (choosing = new AbortController());
    const url = `?${new URLSearchParams(new FormData(menu.form))}`;
    main().ariaBusy = "true";
    const reply = await fetch(url, { signal: mine.signal }).catch(() => null);
    const html = reply?.ok && (await reply.text().catch(() => null));
    if (mine !== choosing) return;
    choosing = main().ariaBusy = null;
    if (!html || reply.redirected) {
      menu.form.reset();
      return fail("That choice cannot be shown: it is gone, you were logged out, or the server cannot be reached.");
    }
    const focused = document.activeElement.name;
    history.replaceState(null, "", url);
    say(null);
    replacePage(parsePage(html));
    if (focused) main().querySelector(`[name="${CSS.escape(focused)}"]`)?.focus();
  }

  document.addEventListener("change", ({ target }) => {
    if (target.matches("main select") && choosesPage(target.form)) showChoice(target);
  });

  // The fields of a version's config

  const CHOICE = ".choice > .field select";

  function showOptions(menu) {
    for (const options of menu.closest(".choice").querySelectorAll("[data-options-of]")) {
      options.hidden = options.dataset.optionsOf !== menu.value;
    }
  }

  document.addEventListener("change", ({ target }) => target.matches(CHOICE) && showOptions(target));

  let rowsAdded = 0;

  document.addEventListener("click", ({ target, detail }) => {
    // The next row's button slides under the pointer.
    if (target.matches("[data-remove-row]") && detail < 2) target.closest("tr").remove();
    if (target.matches("[data-add-row]")) {
      const table = target.closest(".rows");
      const body = table.querySelector("tbody");
      const key = `n${Date.now()}${rowsAdded++}`;
      body.insertAdjacentHTML("beforeend", table.querySelector("template").innerHTML.replaceAll("__key__", key));
      body.lastElementChild.querySelector("input, select, textarea").focus();
    }
  });

  revealErrors();
})();
