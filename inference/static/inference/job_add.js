"use strict";

// Django drops the folders from an upload's name, and a partition such as year=2024/ is a column.
document.addEventListener("formdata", ({ target, formData }) => {
  const files = [...(target.elements.folder?.files ?? [])];
  const paths = files.map((file) => file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name);
  if (files.length) formData.set("folder_paths", JSON.stringify(paths));
});
