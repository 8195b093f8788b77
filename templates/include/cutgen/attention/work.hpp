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
  int position;            // of the first token among its sequence's keys; negative if it comes before them all
  int source;              // the sequence's first row of K and V, or its row of the table
  int live_begin, length;  // the keys that some query of the sequence sees; all else in memory may be NaN
  int first_key, steps;    // no steps: the end of the list
  int split, splits;
  int index;  // in the list; also the slot of its partial result
};

struct Counters {
  int claimed, count;
};

struct Indices {
  int32_t const* data;
  int64_t stride;

  CUTGEN_FN int within(int at, int low, int high) const { return lesser(greater(data[at * stride], low), high); }
};

struct Sequence {
  int token, tokens, source, length, live_begin;
  int tiles, steps;  // `steps` is the most that one tile takes
};

struct Batch {
  Indices q_offsets, keys;  // `keys` is offsets too, or a paged cache's lengths
  int sequences, tokens;
  int key_limit;        // the rows of K, or the keys that a row of the table can name
  int pack, groups;     // query heads in a tile, which share a KV head; and how many such groups there are
  int tile_tokens;      // tokens in a tile
  int section_keys;     // keys times groups that fit L2 together
  int blocks;           // that splitting should keep busy; 0 for no splitting
  int forced_splits;    // or else 0
  int capacity, slots;  // of the list, and of the partial results
  Counters* counters;
  Work* list;
  bool is_listed;  // by a kernel of its own
};

// Sums over the sequences: of their tiles, of their costs, and of the squares of those.
struct Load {
  float tiles, cost, squares;

  CUTGEN_FN void operator+=(Load other) { tiles += other.tiles, cost += other.cost, squares += other.squares; }
};

// The pieces that splitting makes. They go to the sequences by their share of `cost`; or equally to the `first` few.
struct Sharing {
  int pieces;
  float cost;
  int first;
};

// Several pieces for each block balance better, where each still has enough steps to hide its start and its end.
constexpr int kMostPiecesPerBlock = 4, kStepsPerPiece = 24;

// A shorter piece would spend more on its partial result than the split saves.
CUTGEN_FN constexpr int fewest_steps(int rows) { return 2 + rows / 8; }

template <class Spec, int kTileKeys> struct Cutter {
  static constexpr float kHair = 1e-4f;  // so that a whole quotient is not rounded to its neighbour

  Batch const& batch;

  CUTGEN_FN static int first_seen(int position) { return Spec::kWindow ? greater(position - Spec::kWindow + 1, 0) : 0; }

  CUTGEN_FN Sequence sequence(int index) const {
    Sequence s;
    s.token = batch.q_offsets.within(index, 0, batch.tokens);
    s.tokens = batch.q_offsets.within(index + 1, s.token, batch.tokens) - s.token;
    int const first = batch.keys.within(index, 0, batch.key_limit);
    s.source = Spec::kPaged ? index : first;
    s.length = Spec::kPaged ? first : batch.keys.within(index + 1, first, batch.key_limit) - first;
    s.live_begin = first_seen(s.length - s.tokens);
    s.tiles = ceil_div(s.tokens, batch.tile_tokens);
    s.steps = greater(ceil_div(s.length, kTileKeys) - s.live_begin / kTileKeys, 1);
    if (Spec::kWindow) s.steps = lesser(s.steps, (Spec::kWindow + batch.tile_tokens) / kTileKeys + 2);
    return s;
  }

  CUTGEN_FN Load load(Sequence const& s) const {
    float const tiles = float(s.tiles) * float(batch.groups), cost = tiles * float(s.steps);
    return {tiles, cost, cost * cost};
  }

  // Whether tiles of one length, split into at most so many pieces, leave few blocks idle in their last round.
  CUTGEN_FN bool fill_the_blocks(float tiles, int pieces) const {
    float const rounds = tiles * greater(floorf(float(pieces) / tiles + kHair), 1.0f) / float(batch.blocks);
    return rounds >= 0.9f * ceilf(rounds - kHair);
  }

  CUTGEN_FN Sharing sharing(Load total) const {
    if (!batch.blocks || !total.tiles) return {};
    int const most = kMostPiecesPerBlock * batch.blocks;
    // Among unequal sequences, rounding leaves some pieces twice as long as others, so all are cut finely.
    if (total.squares * float(batch.sequences) > 1.05f * total.cost * total.cost) return {most, total.cost};
    float const each = lesser(total.cost / float(batch.blocks * kStepsPerPiece), float(kMostPiecesPerBlock));
    int pieces = greater(int(each), 1) * batch.blocks;
    if (fill_the_blocks(total.tiles, pieces)) return {pieces, total.cost};

    // Only the tiles that make no whole round are split, into rounds of their own.
    float const of_each = total.tiles / float(batch.sequences);
    float const left = total.tiles - floorf(total.tiles / float(batch.blocks)) * float(batch.blocks);
    int const first = greater(int(ceilf(left / of_each - kHair)), 1);
    for (pieces = batch.blocks; pieces < most && !fill_the_blocks(float(first) * of_each, pieces);)
      pieces += batch.blocks;
    return {pieces, total.cost, first};
  }

  // A sequence's share is rounded down, so that all the split ones fit the slots.
  CUTGEN_FN int splits(Sequence const& s, int index, Sharing const& sharing) const {
    if (batch.forced_splits) return lesser(batch.forced_splits, s.steps);
    if (!sharing.pieces || !s.tiles || (sharing.first && index >= sharing.first)) return 1;
    float const whole = sharing.first ? float(sharing.first) * load(s).cost : sharing.cost;
    int const share = int(float(s.steps) * float(sharing.pieces) / whole + kHair);
    return greater(lesser(share, s.steps / fewest_steps(lesser(s.tokens, batch.tile_tokens) * batch.pack)), 1);
  }

  CUTGEN_FN int64_t pieces(Sequence const& s, int splits) const { return int64_t(s.tiles) * batch.groups * splits; }

  // The list has the greatest rank first: split sequences, whose slots are their places in it, and then the longest.
  CUTGEN_FN static int64_t rank(Sequence const& s, int splits, int index) {
    return int64_t(splits > 1) << 62 | int64_t(s.steps) << 31 | (INT32_MAX - index);
  }

  // A sequence's pieces come in sections of heads whose keys stay in L2. In a section the last tiles, which see the
  // most keys, come first. Heads vary fastest, since they share pages. A split sequence is one section.
  CUTGEN_FN Work piece(Sequence const& s, int splits, int local, int index) const {
    int const fitting = greater(batch.section_keys / greater(s.length - s.live_begin, 1), 1);
    int const section = splits > 1 ? batch.groups : ceil_div(batch.groups, ceil_div(batch.groups, fitting));
    int const first_group = local / (s.tiles * splits) / section * section;
    int const width = lesser(section, batch.groups - first_group);
    local -= first_group * s.tiles * splits;
    int const skipped = (s.tiles - 1 - local / width / splits) * batch.tile_tokens;

    Work work;
    work.token = s.token + skipped;
    work.tokens = lesser(s.tokens - skipped, batch.tile_tokens);
    work.head = (first_group + local % width) * batch.pack;
    work.position = s.length - s.tokens + skipped;
    work.source = s.source, work.live_begin = s.live_begin, work.length = s.length;
    work.split = local / width % splits, work.splits = splits, work.index = index;

    // Steps start at multiples of the tile, so a row's sums do not depend on which rows share its tile.
    int const begin = first_seen(work.position) / kTileKeys;
    int const steps = ceil_div(Spec::kCausal ? greater(work.position + work.tokens, 0) : s.length, kTileKeys) - begin;
    work.first_key = (begin + work.split * (steps / splits) + lesser(work.split, steps % splits)) * kTileKeys;
    work.steps = steps / splits + (work.split < steps % splits);
    // Nothing to see is one step past the end, which loads nothing and is wholly masked.
    if (!work.steps) work.first_key = round_up(s.length, kTileKeys), work.steps = 1;
    return work;
  }
};

}  // namespace cutgen::attention
