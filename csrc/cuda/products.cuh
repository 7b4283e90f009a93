// The two products that the manifold and projection terms have in common. With C = left right',
// the term is a mean of C's squares, and C times the `targets` is the direction of its gradient.
//
// A Term supplies, with rows numbered by their place in its own order:
//
//   rows(), depth(), most_partners()   the shape of C
//   partners(tile)                     the columns of C that a tile of rows needs
//   left(place, k), right(partner, k)  quads of the two factors
//   mask(place, partner, quad)         a quad of C, with zeros where a pair does not count
//   target(partner, col)               a quad of the second product's right factor
//   tally(place)                       what a row adds to the term beside its squares
//   gradient, row_at(place)            where the direction goes
#pragma once

#include "tile.cuh"

namespace camels::cuda {

// The term is `squares` over `count`.
struct Tally {
  double squares = 0;
  double count = 0;

  __device__ double divisor() const { return fmax(count, 1.0); }
  // A factor that passes a NaN or an infinity on to every row's gradient.
  __device__ double poison() const { return fabs(squares) < INFINITY ? 1 : NAN; }
};

// A band is the part of C that belongs to one tile of rows.
//
// With many tiles of rows, or very little work, a block takes a tile of rows through both products,
// and holds one tile of C at a time. Otherwise that would leave most of the card idle. Then one
// launch writes the band of C in slices, and a second one reads it.
template <class T, class Term>
struct Products {
  Term term;
  bool fused = false;
  int owners = 0;  // blocks if fused, and else tiles of rows: each has a band and a tally
  Slices slices;
  RowMajor<T> bands;
  Tally* tallies = nullptr;

  Products() = default;

  Products(const Term& term, const Device& device) : term(term) {
    constexpr int64_t kShortDepth = 4 * kTile;
    const int64_t tiles = ceil_div(term.rows(), kTile);
    const int64_t partner_tiles = ceil_div(term.most_partners(), kTile);
    fused = tiles >= kFullCard || partner_tiles * term.depth() <= kShortDepth;
    owners = blocks_for(tiles, 1, 4 * kFullCard);
    if (!fused) slices = Slices(term.depth(), tiles * partner_tiles);
    bands = scratch_matrix<T>(int64_t{owners} * slices.count * kTile,
                              fused ? kTile : term.most_partners(), device);
    tallies = device.scratch<Tally>(owners);
  }

  CAMELS_ANYWHERE int partner_tiles() const { return int(ceil_div(bands.width, kTile)); }

  CAMELS_ANYWHERE int gradient_tiles() const {
    return term.gradient.rows == 0 ? 0 : int(ceil_div(term.gradient.width, kTile));
  }

  __device__ Range tile_of_rows(int64_t index) const {
    return Range{0, term.rows()}.part(index, kTile);
  }

  __device__ T* band(int owner, int slice, int64_t line) const {
    return bands[(int64_t{owner} * slices.count + slice) * kTile + line];
  }

  __device__ Quad<T> read_band(int owner, int line, int64_t k) const {
    Quad<T> sum = load(band(owner, 0, line) + k);
    CAMELS_NOT_UNROLLED
    for (int slice = 1; slice < slices.count; ++slice) {
      sum = sum + load(band(owner, slice, line) + k);
    }
    return sum;
  }

  // Writes a tile of C, or one slice's share of it, from `out` on.
  __device__ void form(Range rows, Range partners, Range depth, T* out) const {
    const Patch<T> patch = multiply<T>(
        along_depth(rows, [&](int i, int64_t k) { return term.left(rows.begin + i, k); }),
        along_depth(partners, [&](int j, int64_t k) { return term.right(partners.begin + j, k); }),
        depth);
    patch.for_each(rows, partners, [&](int64_t place, int64_t partner, Quad<T> quad) {
      store(out + (place - rows.begin) * bands.width + (partner - partners.begin),
            term.mask(place, partner, quad));
    });
  }

  // This thread's share of the band's squares.
  __device__ double band_squares(int owner, Range rows, Range partners) const {
    constexpr int kThreadsPerLine = kThreads / kTile;
    const int line = threadIdx.x / kThreadsPerLine;
    if (line >= rows.size()) return 0;
    double sum = 0;
    CAMELS_NOT_UNROLLED
    for (int64_t k = threadIdx.x % kThreadsPerLine * kQuad; k < partners.size();
         k += kThreadsPerLine * kQuad) {
      const Quad<T> quad = read_band(owner, line, k);
      sum += add_dot(T{0}, quad, quad);
    }
    return sum;
  }

  __device__ Tally own_row_tally(Range rows) const {
    return threadIdx.x < rows.size() ? term.tally(rows.begin + threadIdx.x) : Tally{};
  }

  __device__ void write_tally(int owner, Tally share) const {
    const Tally sum{block_sum(share.squares), block_sum(share.count)};
    if (threadIdx.x == 0) tallies[owner] = sum;
  }

  // Writes or adds one tile of the band times the targets.
  __device__ void apply(int owner, Range rows, Range partners, int tile, bool add) const {
    const Range cols = Range{0, term.gradient.width}.part(tile, kTile);
    const Patch<T> patch = multiply<T>(
        along_depth(rows, [&](int i, int64_t k) { return read_band(owner, i, k); }),
        across_depth(
            cols,
            [&](int j, int64_t k) { return term.target(partners.begin + k, cols.begin + j); }),
        {0, partners.size()});
    patch.for_each(rows, cols, [&](int64_t place, int64_t col, Quad<T> quad) {
      T* out = term.gradient[term.row_at(place)] + col;
      store_up_to(cols.end - col, out, add ? quad + load_up_to(cols.end - col, out) : quad);
    });
  }

  // For every lane of a warp, once the products have run.
  __device__ Tally total() const {
    return {warp_sum_of(owners, [&](int64_t i) { return tallies[i].squares; }),
            warp_sum_of(owners, [&](int64_t i) { return tallies[i].count; })};
  }
};

template <class T, class Term>
struct FusedProducts : Products<T, Term> {
  static constexpr size_t kSharedBytes = sizeof(Stages<T>);

  CAMELS_ANYWHERE int blocks() const { return this->fused ? this->owners : 0; }

  __device__ void run(int block) const {
    const Term& term = this->term;
    Tally share;
    for (int64_t index = block; index * kTile < term.rows(); index += blocks()) {
      const Range rows = this->tile_of_rows(index), all_partners = term.partners(rows);
      const Tally own = this->own_row_tally(rows);
      share = {share.squares + own.squares, share.count + own.count};
      for (int64_t step = 0; step * kTile < all_partners.size(); ++step) {
        const Range partners = all_partners.part(step, kTile);
        this->form(rows, partners, {0, term.depth()}, this->band(block, 0, 0));
        __syncthreads();
        share.squares += this->band_squares(block, rows, partners);
        for (int tile = 0; tile < this->gradient_tiles(); ++tile) {
          this->apply(block, rows, partners, tile, /*add=*/step > 0);
        }
      }
    }
    this->write_tally(block, share);
  }
};

template <class T, class Term>
struct FormBands : Products<T, Term> {
  static constexpr size_t kSharedBytes = sizeof(Stages<T>);

  CAMELS_ANYWHERE int blocks() const {
    return this->fused ? 0 : this->owners * this->slices.count * this->partner_tiles();
  }

  __device__ void run(int block) const {
    const Slices& slices = this->slices;
    const int owner = block % this->owners, slice = block / this->owners % slices.count;
    const int tile = block / this->owners / slices.count;
    const Range rows = this->tile_of_rows(owner);
    const Range partners = this->term.partners(rows).part(tile, kTile);
    if (partners.size() <= 0) return;
    this->form(rows, partners, Range{0, this->term.depth()}.part(slice, slices.length),
               this->band(owner, slice, 0) + tile * kTile);
  }
};

// A band has a block for each tile of its gradient, and one for its tally.
template <class T, class Term>
struct ApplyBands : Products<T, Term> {
  static constexpr size_t kSharedBytes = sizeof(Stages<T>);

  CAMELS_ANYWHERE int blocks() const {
    return this->fused ? 0 : this->owners * (this->gradient_tiles() + 1);
  }

  __device__ void run(int block) const {
    const int owner = block % this->owners, tile = block / this->owners;
    const Range rows = this->tile_of_rows(owner), partners = this->term.partners(rows);
    if (tile == this->gradient_tiles()) {
      Tally share = this->own_row_tally(rows);
      share.squares += this->band_squares(owner, rows, partners);
      this->write_tally(owner, share);
    } else if (partners.size() > 0) {
      this->apply(owner, rows, partners, tile, /*add=*/false);
    }
  }
};

// Runs two terms' products side by side. A term that is off has no blocks.
template <class T, class A, class B>
void enqueue_products(const Products<T, A>& a, const Products<T, B>& b, const Device& device) {
  launch("products", device, FusedProducts<T, A>{a}, FusedProducts<T, B>{b});
  launch("form_bands", device, FormBands<T, A>{a}, FormBands<T, B>{b});
  launch("apply_bands", device, ApplyBands<T, A>{a}, ApplyBands<T, B>{b});
}

}  // namespace camels::cuda
