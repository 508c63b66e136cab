// Lists what a reader cannot see on the page: what is off the screen, cut off or too faint.
// It also lists the controls that have no label, or that the Tab key does not reach.
() => {
  for (const panel of document.querySelectorAll("main details")) panel.open = true;
  // The browser sends these only later.
  for (const name of ["resize", "toggle"]) dispatchEvent(new Event(name));
  for (const animation of document.getAnimations()) animation.cancel();
  const width = document.documentElement.clientWidth;
  const faults = new Set();
  if (document.documentElement.scrollWidth > width) faults.add("the page scrolls sideways");

  const OFF_SCREEN = ".skip-to-content-link, .visually-hidden, .selector-chooser, #nav-sidebar:not(.shifted *), option";

  function isCut(element, box) {
    // Code and drawings scroll by design.
    if (element.closest("pre, svg")) return false;
    for (let outer = element; outer !== document.body; outer = outer.parentElement) {
      const style = getComputedStyle(outer);
      if (style.textOverflow === "ellipsis") box = outer.getBoundingClientRect();
      const clips = style.overflowX !== "visible" || outer.matches("td, th");
      if (clips && box.right > outer.getBoundingClientRect().right + 1) return true;
    }
    return box.left < -1 || box.right > width + 1;
  }

  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminances = new Map();

  // Of these colours, painted one over the other.
  function luminance(colours) {
    if (!luminances.has(String(colours))) {
      for (const colour of colours) {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
      }
      const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) =>
        byte <= 10 ? byte / 3294.6 : ((byte / 255 + 0.055) / 1.055) ** 2.4,
      );
      luminances.set(String(colours), 0.2126 * r + 0.7152 * g + 0.0722 * b);
    }
    return luminances.get(String(colours));
  }

  // As WCAG 2 defines it.
  function contrast(element) {
    const behind = [];
    let opacity = 100;
    for (let outer = element; outer; outer = outer.parentElement) {
      behind.unshift(getComputedStyle(outer).backgroundColor);
      opacity *= getComputedStyle(outer).opacity;
    }
    const style = getComputedStyle(element);
    const ink = `color-mix(in srgb, ${element.closest("svg") ? style.fill : style.color} ${opacity}%, transparent)`;
    const pair = [luminance(["white", ...behind]), luminance(["white", ...behind, ink])];
    return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
  }

  function check(element, box, text) {
    if (box.width < 2 || !element.checkVisibility({ visibilityProperty: true }) || element.closest(OFF_SCREEN)) return;
    const name = `${element.localName}.${element.classList} "${text.trim().slice(0, 24)}"`;
    if (isCut(element, box)) faults.add(`${name} is cut off`);
    if (!text.trim() || element.closest(":disabled")) return;
    const ratio = contrast(element);
    const isLarge = parseFloat(getComputedStyle(element).fontSize) >= 24;
    if (ratio < (isLarge ? 3 : 4.5)) faults.add(`${name} has a contrast of ${ratio.toFixed(1)}`);
  }

  const range = new Range();
  for (const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT); texts.nextNode(); ) {
    const node = texts.currentNode;
    if (!node.data.trim()) continue;
    range.selectNode(node);
    check(node.parentElement, range.getBoundingClientRect(), node.data);
  }
  for (const field of document.querySelectorAll("input, select, textarea")) {
    check(field, field.getBoundingClientRect(), field.matches("[type=checkbox], [type=radio]") ? "" : field.value);
  }
  for (const control of document.querySelectorAll("main :is(a, button, input, select, textarea)")) {
    if (!control.checkVisibility() || control.closest("#swagger-ui")) continue;
    const shown = control.type === "submit" ? control.value : "";
    const label = control.labels?.length || control.ariaLabel || control.title || control.hasAttribute("aria-labelledby");
    const html = control.outerHTML.slice(0, 80);
    if (!label && !shown && !(control.matches("a, button") && control.textContent.trim())) faults.add(`${html} has no label`);
    if (control.tabIndex < 0) faults.add(`${html} is out of the keyboard's reach`);
  }
  return [...faults];
};
