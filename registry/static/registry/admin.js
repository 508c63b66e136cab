"use strict";

const parsePage = (html) => new DOMParser().parseFromString(html, "text/html");

function revealErrors() {
  for (const panel of document.querySelectorAll("details:has(.wrong)")) panel.open = true;
}

// A plain form shows no progress, and forgets its files if the server refuses it.
const LARGE_UPLOAD_BYTES = 8 * 2 ** 20;

function uploadWithProgress(form) {
  const [bar, note, button] = ["progress", "output", "[name=_save]"].map((s) => form.querySelector(s));
  const request = new XMLHttpRequest();
  const megabytes = (bytes) => Math.round(bytes / 2 ** 20).toLocaleString();
  request.upload.onprogress = ({ loaded, total }) => {
    bar.value = loaded / total;
    note.value = loaded < total ? `${megabytes(loaded)} of ${megabytes(total)} MB` : "Storing…";
  };
  request.onloadend = () => {
    if (request.status === 200 && request.responseURL !== location.href) {
      return location.assign(request.responseURL);
    }
    const refused = parsePage(request.responseText).getElementById(form.id);
    if (!refused) {
      bar.hidden = true;
      button.disabled = false;
      note.value = `The upload failed: ${request.statusText || "the connection was closed"}.`;
      return;
    }
    for (const input of form.querySelectorAll("[type=file]")) {
      refused.querySelector(`#${input.id}`).replaceWith(input);
    }
    form.replaceWith(refused);
    revealErrors();
    refused.scrollIntoView();
  };
  request.open("POST", location.href);
  request.send(new FormData(form));
  bar.hidden = false;
  button.disabled = true;
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("id") !== "upload") return;
  const bytes = [...form.elements.file.files].reduce((sum, file) => sum + file.size, 0);
  if (bytes < LARGE_UPLOAD_BYTES) return;
  event.preventDefault();
  uploadWithProgress(form);
});

let rowsAdded = 0;

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-copy]")) {
    // navigator.clipboard exists only under HTTPS and on localhost.
    getSelection().selectAllChildren(target.closest(".copyable").querySelector("pre"));
    if (document.execCommand("copy")) target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  }
  if (target.matches("[data-remove-row]")) target.closest("tr").remove();
  if (target.matches("[data-add-row]")) {
    const table = target.closest(".rows");
    const body = table.querySelector("tbody");
    const key = `n${Date.now()}${rowsAdded++}`;
    body.insertAdjacentHTML("beforeend", table.querySelector("template").innerHTML.replaceAll("__key__", key));
    body.lastElementChild.querySelector("input, select, textarea").focus();
  }
});

document.addEventListener("change", ({ target }) => {
  if (!target.matches(".choice > .field select")) return;
  for (const options of target.closest(".choice").querySelectorAll("[data-options-of]")) {
    options.hidden = options.dataset.optionsOf !== target.value;
  }
});

revealErrors();
