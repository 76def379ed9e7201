// Changes text under the reader's eyes without costing them their selection, focus or scroll position.

/** Makes `old` look like `fresh`, keeping every node that it can. */
export function patch(old, fresh) {
  if (old instanceof Text && fresh instanceof Text) {
    let same = 0;
    while (same < old.length && old.data[same] === fresh.data[same]) same++;
    old.replaceData(same, old.length - same, fresh.data.slice(same));
  } else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
  } else if (old.localName !== "button") { // which may be saying "Copied"
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    freshes.forEach((child, index) => {
      if (!olds[index]) old.append(child);
      else if (!olds[index].isEqualNode(child)) patch(olds[index], child);
    });
    for (const extra of olds.slice(freshes.length)) extra.remove();
  }
}

/** Runs `change`. If that replaces selected nodes in `root`, the same characters are selected again. */
export function keepingSelection(root, change) {
  const selection = getSelection();
  const ends = () => [[selection.anchorNode, selection.anchorOffset], [selection.focusNode, selection.focusOffset]];
  const indices = () => ends().map(([node, offset]) => (root.contains(node) ? charactersBefore(root, node, offset) : null));
  if (selection.isCollapsed) return change();
  const before = indices();
  change();
  const after = indices();
  if (before.every((index, end) => index === after[end])) return;
  selection.setBaseAndExtent(...ends().flatMap((now, end) => (before[end] === null ? now : positionOf(root, before[end]))));
}

function charactersBefore(root, node, offset) {
  const range = new Range();
  range.setStart(root, 0);
  range.setEnd(node, offset);
  return range.toString().length;
}

function positionOf(root, characters) {
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    if (characters <= texts.currentNode.length) return [texts.currentNode, characters];
    characters -= texts.currentNode.length;
  }
  return [root, root.childNodes.length];
}
