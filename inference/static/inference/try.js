"use strict";

(() => {
  const form = document.getElementById("try");
  const stop = document.getElementById("stop");
  const result = () => document.getElementById("result");
  const waiting = document.getElementById("waiting");
  const row = document.getElementById("row");
  const message = form.elements["input-message"];
  let sent = "";
  let running = null;
  let filling = null;

  function paragraph(className, textContent = "") {
    return Object.assign(document.createElement("p"), { className, textContent });
  }

  function addText(text, reasoning) {
    if (result().className !== "streaming") {
      result().className = "streaming";
      waiting.hidden = true;
      result().replaceChildren(paragraph("prose reasoning"), paragraph("prose"));
    }
    result().children[0].append(reasoning);
    result().children[1].append(text);
  }

  // The server has escaped everything in these parts. Generated text never becomes HTML.
  function show({ text, reasoning, ...parts }) {
    if (text !== undefined) return addText(text, reasoning);
    const streamed = result().className === "streaming" ? [...result().children] : [];
    for (const [id, html] of Object.entries(parts)) document.getElementById(id).outerHTML = html;
    if (!parts.result) return;
    if (result().className === "failed") result().prepend(...streamed);
    else if (message?.value === sent) message.value = "";
    result().querySelector("form")?.append(form.elements.csrfmiddlewaretoken.cloneNode());
    for (const field of form.querySelectorAll("[data-path]")) {
      const wrong = field.dataset.path === result().dataset.wrong;
      field.parentElement.classList.toggle("wrong", wrong);
      if (wrong) field.closest("details")?.setAttribute("open", "");
    }
  }

  function end(className, message) {
    if (result().className !== "streaming") result().replaceChildren();
    result().className = "failed";
    result().append(paragraph(className, message));
  }

  // A new log-in changes the token.
  const csrfToken = () => document.cookie.match(/(?:^|; )(?:batchline_)?csrftoken=(\w+)/)?.[1] ?? "";
  const ask = (url, options) => fetch(url, options).then((reply) => reply.json()).catch(() => ({}));

  async function explainWait(run) {
    const waits = () => run === running && result().className === "running";
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, 1000));
      const { why } = waits() ? await ask(form.dataset.waiting) : {};
      if (!waits()) return;
      waiting.hidden = !why;
      if (why !== waiting.textContent) waiting.textContent = why ?? "";
    }
  }

  async function fillFromRow() {
    const text = row.value;
    if (!text.trim()) return;
    const body = new URLSearchParams({ row: text, csrfmiddlewaretoken: csrfToken() });
    const { fields, problem } = await ask(row.dataset.url, { method: "POST", body });
    if (text !== row.value) return;
    for (const [name, value] of Object.entries(fields ?? {})) form.elements[name].value = value;
    row.parentElement.classList.toggle("wrong", !fields);
    const lost = "Nothing was filled in: the server cannot be reached, or you were logged out.";
    document.getElementById("row-note").textContent = fields ? "The row is filled in below." : (problem ?? lost);
  }

  row?.addEventListener("input", () => (filling = fillFromRow()));

  // A row that is pasted into one of its cells is meant for all of them.
  form.addEventListener("paste", (event) => {
    const text = event.clipboardData.getData("text");
    const isRow = event.target.matches(".number") ? /[\t;]|,.*,/ : /\t/;
    if (!row || !event.target.matches("input[name^=input-]") || !isRow.test(text.trim())) return;
    event.preventDefault();
    row.value = text;
    filling = fillFromRow();
  });

  async function follow(signal) {
    await filling;
    form.elements.csrfmiddlewaretoken.value = csrfToken();
    signal.throwIfAborted();
    // fetch reports no progress of an upload.
    const request = new XMLHttpRequest();
    const loggedOut = () => request.responseURL !== form.action;
    let read = 0;
    request.onprogress = () => {
      if (request.status !== 200 || loggedOut()) return;
      const lines = request.responseText.slice(read).split("\n").slice(0, -1);
      for (const line of lines) {
        read += line.length + 1;
        show(JSON.parse(line));
      }
    };
    if ([...form.elements].some((field) => field.files?.length)) document.dispatchEvent(new CustomEvent("uploading", { detail: request }));
    await new Promise((resolve, reject) => {
      request.onload = resolve;
      request.onerror = () => reject(new Error("The server cannot be reached, or the connection was lost. Try again."));
      request.onabort = () => reject(new Error("Stopped."));
      signal.onabort = () => request.abort();
      request.open("POST", form.action);
      request.send(new FormData(form));
    });
    if (loggedOut()) throw new Error("You were logged out. Log in in another tab, then try again.");
    if (request.status !== 200) {
      const refusal = request.getResponseHeader("Content-Type")?.startsWith("application/json") && JSON.parse(request.responseText);
      throw new Error(refusal?.error?.message ?? `The server answered ${request.status}. Load the page again.`);
    }
    if (result().matches(".running, .streaming")) throw new Error("The connection closed before the result came.");
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running?.abort();
    const mine = (running = new AbortController());
    sent = message?.value ?? "";
    // The last answer becomes one of the chat's turns.
    if (message) result().replaceChildren();
    result().className = "running";
    stop.hidden = false;
    explainWait(mine);
    try {
      await follow(mine.signal);
    } catch (error) {
      if (mine !== running) return;
      mine.signal.aborted ? end("hint", "Stopped.") : end("notice failed", error.message);
    }
    stop.hidden = waiting.hidden = true;
  });

  stop.addEventListener("click", () => running.abort());

  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });

  function random({ datatype, shape, min, max }) {
    const low = min ?? Math.min(0, (max ?? 1) - 1);
    const high = max ?? low + 1;
    const one = () => {
      const value = low + Math.random() * (high - low);
      if (datatype === "BOOL") return value > 0.5;
      const rounded = datatype.includes("INT") ? Math.round(value) : Number(value.toPrecision(3));
      return Math.min(Math.max(rounded, low), high);
    };
    const nest = ([length, ...inner]) =>
      length === undefined ? one() : Array.from({ length: length < 0 ? 4 : length }, () => nest(inner));
    return nest(shape);
  }

  form.addEventListener("click", ({ target }) => {
    const field = target.dataset.fills && document.getElementById(target.dataset.fills);
    if (field) field.value = JSON.stringify(random(JSON.parse(field.dataset.fill))).replaceAll(",", ", ");
  });
})();
