// Makes a live element equal to a fresh copy by changing only what differs. Nodes that stay keep
// their focus, selection, scroll position and typed text.

// A node is only ever reused for one with the same key, so a row never becomes another row.
function keyOf(node) {
  if (!(node instanceof Element)) {
    const before = node.previousElementSibling;
    return `text after ${before && keyOf(before)}`;
  }
  const name = ["data-key", "id", "href", "action", "class"].find((one) => node.hasAttribute(one));
  return `${node.nodeName} ${name && node.getAttribute(name)}`;
}

export function morph(live, fresh) {
  if (live.isEqualNode(fresh)) return;
  if (!(live instanceof Element)) {
    live.data = fresh.data;
    return;
  }
  if (live.dataset.source) {
    // Its content is loaded by itself.
    live.dataset.source = fresh.dataset.source;
    return;
  }
  for (const name of live.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) live.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  }
  morphChildren(live, fresh);
}

export function morphChildren(live, fresh) {
  const spare = Map.groupBy(live.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const gone of [...spare.values()].flat()) gone.remove();
  let next = live.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    // Moving a node would take its focus, so the others move around it.
    if (kept && (kept === next || kept.contains(document.activeElement))) next = kept.nextSibling;
    else live.insertBefore(kept ?? node, next);
  }
}
