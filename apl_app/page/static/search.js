// Finding classes by a few typed letters, with typing errors forgiven.

const spaced = (text) => text.normalize("NFKC").toLowerCase().replace(/[_\s]+/g, " ").trim();
export const isSameName = (one, other) => spaced(one) === spaced(other);

/** The names in a text such as "Cloud, Snow". The separators are those of api.py. */
export const namesIn = (text) => text.split(/[,;，；、]/).map((name) => name.trim()).filter(Boolean);

const [SAME, SAME_LETTERS, WHOLE_WORDS, BEGINNINGS, INSIDE, MISTYPED, DOUBTFUL] = [0, 1, 2, 3, 4, 10, 100];

function wordsOf(text) {
  const unaccented = text.normalize("NFKD").replace(/\p{M}/gu, "");
  return unaccented.replace(/(\p{Ll})(\p{Lu})/gu, "$1 $2").toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
}

/** The fewest letters to add, drop, change or swap that make `typed` the beginning of `word`. */
function errorsIn(typed, word) {
  let [older, above] = [[], Array.from({ length: word.length + 1 }, (_, length) => length)];
  for (let i = 0; i < typed.length; i++) {
    const row = [i + 1];
    for (let j = 0; j < word.length; j++) {
      const swapped = i && j && typed[i] === word[j - 1] && typed[i - 1] === word[j] ? older[j - 1] + 1 : Infinity;
      row.push(Math.min(above[j + 1] + 1, row[j] + 1, above[j] + (typed[i] !== word[j]), swapped));
    }
    [older, above] = [above, row];
  }
  return Math.min(...above);
}

/** How far a typed word is from a name's. "ant" in "elephant", or "bat" for "cat", is more likely another class. */
function wordDistance(typed, word) {
  if (word.startsWith(typed)) return word === typed ? WHOLE_WORDS : BEGINNINGS;
  if (word.includes(typed)) return /^[a-z\d]{1,3}$/.test(typed) ? DOUBTFUL : INSIDE;
  if (typed.length < 3 || /^\d+$/.test(typed)) return Infinity; // 2011 is no slip for 2012
  const errors = errorsIn(typed, word.slice(0, typed.length + 2));
  if (errors > (typed.length < 6 ? 1 : 2)) return Infinity;
  const isLikely = typed.length >= (errors > 1 ? 8 : 4) && typed[0] === word[0] && !/\d/.test(typed);
  return (isLikely ? MISTYPED : DOUBTFUL) + errors;
}

function distance(typed, name) {
  if (isSameName(typed, name)) return SAME;
  const [wanted, words] = [wordsOf(typed), wordsOf(name)];
  if (!wanted.length) return name.includes(typed) ? INSIDE : Infinity;
  if (wanted.join("") === words.join("")) return SAME_LETTERS;
  const byWord = wanted.map((each) => Math.min(...words.map((word) => wordDistance(each, word))));
  // The second is for spaces that are missing or too many.
  return Math.min(Math.max(...byWord), Math.max(INSIDE, wordDistance(wanted.join(""), words.join(""))));
}

/** The names that match, the closest first, and whether the first is clearly the one that was meant. */
export function search(typed, names, shares = new Map()) {
  const found = names
    .map((name) => ({ name, far: distance(typed, name), share: shares.get(name) ?? 0 }))
    .filter(({ far }) => far < Infinity)
    .sort((a, b) => a.far - b.far || b.share - a.share);
  return { names: found.map(({ name }) => name), isClear: found[0]?.far < Math.min(DOUBTFUL, found[1]?.far ?? Infinity) };
}

/** The classes that a new name may be another spelling, a part or an extension of. */
export const lookAlikes = (typed, names) =>
  names.filter((name) => distance(typed, name) < Infinity || distance(name, typed) < DOUBTFUL);
