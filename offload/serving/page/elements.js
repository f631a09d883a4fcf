// Makes elements and formats numbers. A string only ever becomes a text node.

const byId = (id) => document.getElementById(id);

function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Replaces the children from the first that differs, so that a selection in the others lasts. */
function update(parent, children) {
  let same = 0;
  while (same < children.length && children[same].isEqualNode(parent.childNodes[same])) same++;
  while (parent.childNodes.length > same) parent.lastChild.remove();
  parent.append(...children.slice(same));
}

/** Shows a message, and hides its element if there is none. */
function say(target, message) {
  if (target.textContent !== message) target.textContent = message;
  target.hidden = !message;
}

function formatSize(bytes) {
  for (const [unit, scale] of [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]]) {
    if (bytes >= scale * 0.9995) return `${Number((bytes / scale).toPrecision(3))} ${unit}`;
  }
  return `${Math.round(bytes)} B`;
}

const formatCount = (count) => count.toLocaleString("en");
const formatRate = (rate) => (rate < 100 ? rate.toPrecision(3) : formatCount(Math.round(rate)));

/** Only all is 100%, and only nothing is 0%. */
function formatShare(share) {
  if (share > 0.99 && share < 1) return ">99%";
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`;
}
