// How attention is cut into pieces of work. Plain C++, so that tests can run it without a GPU.
//
// Offsets and lengths live on the GPU and may be anything. They are read here alone, and clamped.
#pragma once

#include <cmath>
#include <cutgen/core/types.hpp>

namespace cutgen::attention {

// One tile of query rows against a run of keys. Row r is head `head + r % pack` of token `token + r / pack`.
struct alignas(16) Work {
  int token, tokens, head;
  int position;             // of the first token among its sequence's keys; negative if it comes before them all
  int source;               // the sequence's first row of K and V, or its row of the table
  int live_begin, length;   // the keys that some query of the sequence sees; all else in memory may be NaN
  int first_key, kv_tiles;  // 0 KV tiles marks the end of the list
  int split, splits;
  int index;  // in the list; also the slot of its partial result
};

struct Counters {
  int claimed, count;
};

// What may be read before the dependency wait, without a promise. Such a load leaves no stale line in L1.
template <bool kSpeculative> using IndexValue = std::conditional_t<kSpeculative, int32_t volatile, int32_t>;

struct Indices {
  int32_t const* data;
  int64_t stride;

  template <bool kSpeculative> CUTGEN_FN int within(int at, int low, int high) const {
    return min(max<int>(static_cast<IndexValue<kSpeculative> const*>(data)[at * stride], low), high);
  }
};

struct Sequence {
  int token, tokens, source, length, live_begin;
  int tiles, kv_tiles;  // `kv_tiles` is the most that one tile takes
};

struct Batch {
  Indices q_offsets, keys;  // `keys` is offsets too, or a paged cache's lengths
  int sequences, tokens;
  int key_limit;        // the rows of K, or the keys that a row of the table can name
  int pack, groups;     // query heads in a tile, which share a KV head; and how many such groups there are
  int tile_tokens;      // tokens in a tile
  int section_keys;     // keys times groups that fit L2 together
  int blocks;           // the blocks that splitting should keep busy; 0 for no splitting
  int forced_splits;    // 0 unless the caller chose the number of splits
  int capacity, slots;  // of the list, and of the partial results
  Counters* counters;
  Work* list;
  bool is_listed;  // whether the schedule kernel writes the list
};

// Sums over the sequences: of their tiles, of their costs, and of the squares of those.
struct Load {
  float tiles, cost, squares;

  CUTGEN_FN void operator+=(Load other) { tiles += other.tiles, cost += other.cost, squares += other.squares; }
};

// How many pieces splitting may make. Sequences get them by their share of `cost`, or the `first` few share them.
struct SplitBudget {
  int pieces;
  float cost;
  int first;
};

// Several pieces for each block balance better, where each still has enough KV tiles to hide its start and its end.
constexpr int kMostPiecesPerBlock = 4, kKvTilesPerPiece = 24;

// Returns the fewest KV tiles in a split. A shorter one would spend more on its partial result than it saves.
CUTGEN_FN constexpr int min_kv_tiles(int rows) { return 2 + rows / 8; }

template <class Spec, int kTileKeys, bool kSpeculative = false> struct Partitioner {
  static constexpr float kEpsilon = 1e-4f;  // so that a whole quotient is not rounded to its neighbour

  Batch const& batch;

  CUTGEN_FN static int first_seen(int position) { return Spec::kWindow ? max(position - Spec::kWindow + 1, 0) : 0; }

  CUTGEN_FN Sequence sequence(int index) const {
    Sequence s;
    s.token = batch.q_offsets.template within<kSpeculative>(index, 0, batch.tokens);
    s.tokens = batch.q_offsets.template within<kSpeculative>(index + 1, s.token, batch.tokens) - s.token;
    int const first = batch.keys.template within<kSpeculative>(index, 0, batch.key_limit);
    s.source = Spec::kPaged ? index : first;
    s.length =
        Spec::kPaged ? first : batch.keys.template within<kSpeculative>(index + 1, first, batch.key_limit) - first;
    s.live_begin = first_seen(s.length - s.tokens);
    s.tiles = ceil_div(s.tokens, batch.tile_tokens);
    s.kv_tiles = max(ceil_div(s.length, kTileKeys) - s.live_begin / kTileKeys, 1);
    if (Spec::kWindow) s.kv_tiles = min(s.kv_tiles, (Spec::kWindow + batch.tile_tokens) / kTileKeys + 2);
    return s;
  }

  CUTGEN_FN Load load(Sequence const& s) const {
    float const tiles = float(s.tiles) * float(batch.groups), cost = tiles * float(s.kv_tiles);
    return {tiles, cost, cost * cost};
  }

  // Whether tiles of one length, split into at most `pieces` pieces, leave few blocks idle in their last wave.
  CUTGEN_FN bool fill_the_blocks(float tiles, int pieces) const {
    float const rounds = tiles * max(floorf(float(pieces) / tiles + kEpsilon), 1.0f) / float(batch.blocks);
    return rounds >= 0.9f * ceilf(rounds - kEpsilon);
  }

  CUTGEN_FN SplitBudget budget(Load total) const {
    if (!batch.blocks || !total.tiles) return {};
    int const most = kMostPiecesPerBlock * batch.blocks;
    // Among unequal sequences, rounding leaves some pieces twice as long as others, so all are cut finely.
    if (total.squares * float(batch.sequences) > 1.05f * total.cost * total.cost) return {most, total.cost};
    float const each = min(total.cost / float(batch.blocks * kKvTilesPerPiece), float(kMostPiecesPerBlock));
    int pieces = max(int(each), 1) * batch.blocks;
    if (fill_the_blocks(total.tiles, pieces)) return {pieces, total.cost};

    // Only the tiles left over after the last whole wave are split, into waves of their own.
    float const of_each = total.tiles / float(batch.sequences);
    float const left = total.tiles - floorf(total.tiles / float(batch.blocks)) * float(batch.blocks);
    int const first = max(int(ceilf(left / of_each - kEpsilon)), 1);
    for (pieces = batch.blocks; pieces < most && !fill_the_blocks(float(first) * of_each, pieces);)
      pieces += batch.blocks;
    return {pieces, total.cost, first};
  }

  // A sequence's share is rounded down, so that all the split ones fit the slots.
  CUTGEN_FN int splits(Sequence const& s, int index, SplitBudget const& budget) const {
    if (batch.forced_splits) return min(batch.forced_splits, s.kv_tiles);
    if (!budget.pieces || !s.tiles || (budget.first && index >= budget.first)) return 1;
    float const whole = budget.first ? float(budget.first) * load(s).cost : budget.cost;
    int const share = int(float(s.kv_tiles) * float(budget.pieces) / whole + kEpsilon);
    return max(min(share, s.kv_tiles / min_kv_tiles(min(s.tokens, batch.tile_tokens) * batch.pack)), 1);
  }

  CUTGEN_FN int64_t pieces(Sequence const& s, int splits) const { return int64_t(s.tiles) * batch.groups * splits; }

  // The list has the greatest rank first: split sequences, whose slots are their places in it, and then the longest.
  CUTGEN_FN static int64_t rank(Sequence const& s, int splits, int index) {
    return int64_t(splits > 1) << 62 | int64_t(s.kv_tiles) << 31 | (INT32_MAX - index);
  }

  // A sequence's pieces come in sections of heads whose keys stay in L2. In a section the last tiles, which see the
  // most keys, come first. Heads vary fastest, since they share pages. A split sequence is one section.
  CUTGEN_FN Work piece(Sequence const& s, int splits, int local, int index) const {
    int const fitting = max(batch.section_keys / max(s.length - s.live_begin, 1), 1);
    int const section = splits > 1 ? batch.groups : ceil_div(batch.groups, ceil_div(batch.groups, fitting));
    int const first_group = local / (s.tiles * splits) / section * section;
    int const width = min(section, batch.groups - first_group);
    local -= first_group * s.tiles * splits;
    int const skipped = (s.tiles - 1 - local / width / splits) * batch.tile_tokens;

    Work work;
    work.token = s.token + skipped;
    work.tokens = min(s.tokens - skipped, batch.tile_tokens);
    work.head = (first_group + local % width) * batch.pack;
    work.position = s.length - s.tokens + skipped;
    work.source = s.source, work.live_begin = s.live_begin, work.length = s.length;
    work.split = local / width % splits, work.splits = splits, work.index = index;

    // KV tiles start at multiples of their size, so a row's result does not depend on which rows share its tile.
    int const begin = first_seen(work.position) / kTileKeys;
    int const kv_tiles = ceil_div(Spec::kCausal ? max(work.position + work.tokens, 0) : s.length, kTileKeys) - begin;
    work.first_key = (begin + work.split * (kv_tiles / splits) + min(work.split, kv_tiles % splits)) * kTileKeys;
    work.kv_tiles = kv_tiles / splits + (work.split < kv_tiles % splits);
    // A piece with no visible keys gets one KV tile past the end, which loads nothing and is wholly masked.
    if (!work.kv_tiles) work.first_key = round_up(s.length, kTileKeys), work.kv_tiles = 1;
    return work;
  }
};

}  // namespace cutgen::attention
