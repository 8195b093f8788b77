// Cuts random batches into work on the host, and checks each piece. Prints how many there were.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cutgen/attention/work.hpp>
#include <map>
#include <numeric>
#include <random>
#include <vector>

using namespace cutgen::attention;

#define CHECK(holds) ((holds) ? void() : (std::printf("line %d: %s\n", __LINE__, #holds), std::exit(1)))

constexpr int kKeys = 32;
std::mt19937 generator(1);

int below(int limit) { return generator() % limit; }

template <bool Paged, bool Causal, int Window> struct Spec {
  static constexpr bool kPaged = Paged, kCausal = Causal;
  static constexpr int kWindow = Window;
};

// Whatever the indices hold, a piece stays inside the buffers, and a row meets each key that it sees exactly once.
template <class Spec> long check_batch(bool wild) {
  int const sequences = 1 + below(5), pack = 1 + below(5);
  std::vector<int32_t> q_offsets{0}, keys{0};
  bool const alike = !below(3);
  for (int i = 0; i < sequences; ++i) {
    q_offsets.push_back(q_offsets.back() + (alike ? 2 : below(below(2) ? 3 : 90)));
    keys.push_back((Spec::kPaged ? 0 : keys.back()) + (alike ? 2500 + below(300) : below(below(2) ? 40 : 3000)));
  }
  Batch batch{
      {q_offsets.data(), 1}, {keys.data(), 1}, sequences,  q_offsets.back(), Spec::kPaged ? 3000 : keys.back(), pack,
      1 + below(7),          64 / pack,        below(9000)};
  if (Spec::kPaged) (below(3) ? batch.blocks : batch.forced_splits) = 1 + below(128);
  for (auto* indices : {&q_offsets, &keys}) {
    for (int32_t& index : *indices) index = wild && below(2) ? int32_t(generator()) >> below(32) : index;
  }

  Partitioner<Spec, kKeys> const partitioner{batch};
  Load load{};
  for (int i = 0; i < sequences; ++i) load += partitioner.load(partitioner.sequence(i));
  long all = 0, split = 0;
  for (int i = 0; i < sequences; ++i) {
    Sequence const s = partitioner.sequence(i);
    int const splits = partitioner.splits(s, i, partitioner.budget(load)), pieces = partitioner.pieces(s, splits);
    std::map<std::pair<int, int>, int> met;  // by token and first head
    for (int local = 0; local < pieces; ++local) {
      Work const w = partitioner.piece(s, splits, local, local);
      CHECK(w.token >= s.token && w.tokens > 0 && w.token + w.tokens <= s.token + s.tokens);
      CHECK(s.token >= 0 && s.token + s.tokens <= batch.tokens && w.head >= 0 && w.head < batch.groups * pack);
      CHECK(w.kv_tiles > 0 && w.kv_tiles <= s.kv_tiles && w.first_key >= 0 && w.first_key % kKeys == 0);
      CHECK(w.source >= 0 && w.length >= 0 && w.length + (Spec::kPaged ? 0 : w.source) <= batch.key_limit);
      Work const first = partitioner.piece(s, splits, local - w.split * batch.groups, 0);  // as the merge finds it
      CHECK(first.split == 0 && first.token == w.token && first.head == w.head);
      for (int t = 0; t < w.tokens; ++t) {
        int const begin = partitioner.first_seen(w.position + t), end = Spec::kCausal ? w.position + t + 1 : w.length;
        CHECK(begin >= w.live_begin);
        met[{w.token + t, w.head}] +=
            std::max(std::min(end, w.first_key + w.kv_tiles * kKeys) - std::max(begin, w.first_key), 0);
      }
    }
    CHECK(int(met.size()) == s.tokens * batch.groups);
    for (auto const& [row, count] : met) {
      int const up_to = std::max(s.length - (s.token + s.tokens - 1 - row.first), 0);
      CHECK(count == (Spec::kWindow ? std::min(up_to, Spec::kWindow) : Spec::kCausal ? up_to : s.length));
    }
    all += pieces, split += splits > 1 ? pieces : 0;
  }
  CHECK(batch.forced_splits || split <= kMostPiecesPerBlock * batch.blocks);
  return all;
}

// Blocks that claim a decode batch's pieces, the split ones first, end close together.
void check_balance(int sequences, int length) {
  constexpr int kBlocks = 132, kGroups = 8;
  std::vector<int32_t> q_offsets(sequences + 1), lengths(sequences, length);
  std::iota(q_offsets.begin(), q_offsets.end(), 0);
  Batch const batch{
      {q_offsets.data(), 1}, {lengths.data(), 1}, sequences, sequences, length, 4, kGroups, 4, 0, kBlocks};
  Partitioner<Spec<true, true, 0>, kKeys> const partitioner{batch};
  Sequence const s = partitioner.sequence(0);
  Load load{};
  for (int i = 0; i < sequences; ++i) load += partitioner.load(s);
  std::vector<int> ends(kBlocks);
  for (int i = 0, split = 0; i < sequences; ++i) {
    int const splits = partitioner.splits(s, i, partitioner.budget(load));
    CHECK((split += splits > 1 ? splits * kGroups : 0) <= kMostPiecesPerBlock * kBlocks);
    for (int local = 0; local < splits * kGroups; ++local) {
      *std::min_element(ends.begin(), ends.end()) += partitioner.piece(s, splits, local, 0).kv_tiles;
    }
  }
  CHECK(*std::max_element(ends.begin(), ends.end()) <= 1.25 * load.cost / kBlocks + 1);
}

int main() {
  for (int sequences = 1; sequences <= 160; ++sequences) {
    for (int length : {1024, 2048, 30000}) check_balance(sequences, length);
  }
  long pieces = 0;
  for (int round = 0; round < 200; ++round) {
    pieces += check_batch<Spec<false, true, 0>>(round % 2) + check_batch<Spec<false, false, 0>>(round % 2);
    pieces += check_batch<Spec<true, true, 0>>(round % 2) + check_batch<Spec<true, true, 500>>(round % 2);
    pieces += check_batch<Spec<true, false, 0>>(round % 2) + check_batch<Spec<false, true, 1>>(round % 2);
  }
  std::printf("%ld\n", pieces);
}
