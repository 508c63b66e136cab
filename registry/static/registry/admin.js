"use strict";

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  // navigator.clipboard exists only under HTTPS and on localhost.
  getSelection().selectAllChildren(target.closest(".copyable").querySelector("pre"));
  if (document.execCommand("copy")) target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
