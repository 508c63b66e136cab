"use strict";

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  // navigator.clipboard exists only under HTTPS and on localhost.
  getSelection().selectAllChildren(target.closest(".copyable").querySelector("pre"));
  if (document.execCommand("copy")) target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// No column of a table is ever out of sight. A cell may break a very long word. A table that is too
// wide wraps all its cells, and if that is not enough it shows each row as a block of labelled cells.
(() => {
  const tablesIn = (root) => root.querySelectorAll(":is(.panel table, #result_list):has(> thead)");

  function labelCells(root) {
    for (const table of tablesIn(root)) {
      const headings = [...table.tHead.rows[0].cells].map((cell) => (cell.querySelector(".text") ?? cell).textContent.trim());
      for (const cell of table.querySelectorAll(":is(th, td):not([data-label])")) {
        cell.dataset.label = cell.closest("thead") || cell.colSpan > 1 ? "" : (headings[cell.cellIndex] ?? "");
        cell.toggleAttribute("data-long", /\S{28}/.test(cell.textContent));
        cell.toggleAttribute("data-date", /^\s*\d{4}-\d\d-\d\d/.test(cell.textContent));
        cell.toggleAttribute("data-empty", !cell.textContent.trim() && !cell.querySelector("input, select, textarea, img, .bar"));
      }
    }
  }

  function isTooWide(table) {
    const frame = table.parentElement;
    const { paddingLeft, paddingRight } = getComputedStyle(frame);
    return table.offsetWidth > frame.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight) + 1;
  }

  function fit() {
    labelCells(document);
    for (const step of ["data-fit-wrapped", "data-fit-stacked"]) {
      for (const table of [...tablesIn(document)].filter(isTooWide)) table.setAttribute(step, "");
    }
  }

  let width = innerWidth;
  addEventListener("resize", () => {
    if (width === innerWidth) return;
    width = innerWidth;
    for (const table of tablesIn(document)) {
      delete table.dataset.fitWrapped;
      delete table.dataset.fitStacked;
    }
    fit();
  });
  // A refresh leaves a row alone only if the new one is just like it.
  document.addEventListener("htmx:before:swap", ({ detail }) => detail.tasks.forEach((task) => labelCells(task.fragment)));
  for (const name of ["toggle", "change", "click"]) addEventListener(name, () => queueMicrotask(fit), name === "toggle");
  new MutationObserver(fit).observe(document.body, { childList: true, characterData: true, subtree: true });
  fit();
})();
