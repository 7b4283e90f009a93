// The loss kernels and what launches them. A loss takes three launches, with the two terms side by
// side in each:
//
//   prepare  unit rows, the rows' order by task, and in one more block the basis
//   terms    the tiled products
//   finish   the sums, and the gradients' last step
//
// Only a basis too large for one block, or more replay rows than one sorted run, takes more.
#include "span.cuh"
#include "term.cuh"

namespace camels::cuda {
namespace {

template <class T>
struct Inputs {
  PendingSpan<T> pending;
  Matrix current, replay, reference;
  TaskIds task_ids;
  Member* runs = nullptr;
  Matrix given_directions;  // projection_loss's, which are copied to `directions`
  T* directions = nullptr;
};

template <class T>
struct Terms {
  Term<T> manifold, orthogonality;
  T* loss = nullptr;
  T* values = nullptr;
};

template <class T>
struct Plan {
  Inputs<T> inputs;
  Terms<T> terms;
};

template <class T>
__global__ void __launch_bounds__(kSpanThreads) prepare_kernel(const Plan<T> plan) {
  const Inputs<T>& in = plan.inputs;
  const int span_blocks = in.pending.blocks;
  if (int(blockIdx.x) < span_blocks) return span_in_one_block(in.pending.span);

  const Warps warps = warps_of_blocks(span_blocks, gridDim.x - span_blocks);
  const Term<T>&manifold = plan.terms.manifold, &orthogonality = plan.terms.orthogonality;
  for (int64_t row = warps.index; row < in.current.rows; row += warps.count) {
    const double inverse =
        write_unit_row(in.current, row, orthogonality.unit + row * in.current.cols);
    if (lane() == 0) orthogonality.inverse[row] = inverse;
  }
  for (int64_t row = warps.index; row < in.replay.rows; row += warps.count) {
    const int64_t cols = in.replay.cols;
    T *now = manifold.unit + row * manifold.stride, *change = now + cols, *then = change + cols;
    const double inverse = write_unit_row(in.replay, row, now);
    if (lane() == 0) manifold.inverse[row] = inverse;
    write_unit_row(in.reference, row, then);
    for (int64_t k = lane(); k < cols; k += kWarp) change[k] = now[k] - then[k];
    place_in_run(in.task_ids, in.replay.rows, row, in.runs);
  }
  const Matrix& given = in.given_directions;
  for (int64_t row = warps.index; row < given.rows; row += warps.count) {
    for (int64_t k = lane(); k < given.cols; k += kWarp) {
      in.directions[row * given.cols + k] = static_cast<T>(element(given, row, k));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) terms_kernel(const Terms<T> terms) {
  const int block = blockIdx.x;
  if (block < terms.manifold.blocks) return compute_term(terms.manifold, block);
  compute_term(terms.orthogonality, block - terms.manifold.blocks);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) finish_kernel(const Terms<T> terms) {
  const Warps warps = warps_of_blocks(0, gridDim.x);
  const Values replay = finish_term(terms.manifold, warps);
  const Values current = finish_term(terms.orthogonality, warps);
  if (warps.index != 0 || lane() != 0) return;
  *terms.loss = static_cast<T>(terms.manifold.weight * replay.term +
                               terms.orthogonality.weight * current.term +
                               terms.manifold.anchor_weight * replay.anchor);
  if (terms.values == nullptr) return;
  terms.values[0] = static_cast<T>(replay.term);
  terms.values[1] = static_cast<T>(current.term);
  terms.values[2] = static_cast<T>(replay.anchor);
}

template <class T>
Term<T> idle_term(const Matrix& z, void* gradient) {
  return {z.rows, z.cols, static_cast<T*>(gradient)};
}

template <class T>
void switch_on(Term<T>& term, int64_t stride, double weight, const Device& device) {
  term.blocks = blocks_for(term.rows, kTile);
  term.stride = stride;
  term.weight = weight;
  term.unit = device.scratch<T>(term.rows * stride);
  term.inverse = device.scratch<double>(term.rows);
  term.sums = device.scratch<Sums>(term.blocks);
}

template <class T>
void plan_manifold(Plan<T>& plan, const LossProblem& problem, const Device& device) {
  Term<T>& term = plan.terms.manifold;
  switch_on(term, 3 * term.cols, problem.lambda_man, device);
  // A row of scratch is [Z E R], so `right` and `left` are its first and last two thirds.
  term.right = term.unit;
  term.left = term.unit + term.cols;
  term.right_rows = term.rows;
  term.depth = 2 * term.cols;
  term.per_pair = problem.per_pair;
  term.anchor_weight = problem.lambda_anchor;
  term.divisor = double(term.rows) * term.rows;
  term.gradient_factor = 4;
  plan.inputs.replay = problem.replay;
  plan.inputs.reference = problem.reference;
  plan.inputs.task_ids = problem.task_ids;
  plan.inputs.runs = device.scratch<Member>(term.rows);
}

template <class T>
void plan_projection(Plan<T>& plan, const Matrix& z, int64_t directions, double weight,
                     const Device& device) {
  Term<T>& term = plan.terms.orthogonality;
  switch_on(term, z.cols, weight, device);
  term.left = term.unit;
  term.right = plan.inputs.directions = device.scratch<T>(directions * z.cols);
  term.right_rows = directions;
  term.depth = z.cols;
  term.divisor = double(z.rows);
  term.gradient_factor = 2;
  plan.inputs.current = z;
}

template <class T>
void enqueue_prepare(const Plan<T>& plan, const Device& device) {
  const Inputs<T>& in = plan.inputs;
  const int64_t rows = std::max({in.current.rows, in.replay.rows, in.given_directions.rows});
  const int blocks = in.pending.blocks + blocks_for(rows, kSpanThreads / kWarp);
  if (blocks == 0) return;
  launch("prepare", prepare_kernel<T>, blocks, kSpanThreads, in.pending.shared_bytes, device.stream,
         plan);
}

template <class T>
void enqueue(Plan<T>& plan, const Device& device) {
  Terms<T>& terms = plan.terms;
  enqueue_prepare(plan, device);
  terms.manifold.sorted = enqueue_merges(plan.inputs.runs, plan.inputs.replay.rows, device);
  if (const int blocks = terms.manifold.blocks + terms.orthogonality.blocks; blocks > 0) {
    launch("terms", terms_kernel<T>, blocks, kThreads, sizeof(Tiles<T>), device.stream, terms);
  }
  const int64_t rows = std::max({terms.manifold.rows, terms.orthogonality.rows, int64_t{1}});
  launch("finish", finish_kernel<T>, blocks_for(rows, kThreads / kWarp), kThreads, 0, device.stream,
         terms);
}

template <class T>
void run_as(const LossProblem& problem, const Device& device) {
  Plan<T> plan;
  plan.terms = {idle_term<T>(problem.replay, problem.grad_replay),
                idle_term<T>(problem.current, problem.grad_current), static_cast<T*>(problem.loss),
                static_cast<T*>(problem.terms)};
  if (problem.has_manifold() || problem.has_anchor()) plan_manifold(plan, problem, device);
  if (problem.has_orthogonality()) {
    const Matrix& reference = problem.reference;
    plan_projection(plan, problem.current, std::min(reference.rows, reference.cols),
                    problem.lambda_orth, device);
    plan.inputs.pending = enqueue_span(reference, problem.compute, plan.inputs.directions, device);
  }
  enqueue(plan, device);
}

template <class T>
void run_as(const ProjectionProblem& problem, const Device& device) {
  Plan<T> plan;
  plan.terms.orthogonality = idle_term<T>(problem.z, problem.grad);
  plan.terms.loss = static_cast<T*>(problem.loss);
  if (!problem.is_empty()) {
    plan_projection(plan, problem.z, problem.directions.rows, 1, device);
    plan.inputs.given_directions = problem.directions;
  }
  enqueue(plan, device);
}

template <class T>
void run_as(const BasisProblem& problem, const Device& device) {
  if (problem.max_rank() == 0) return;
  Plan<T> plan;
  plan.inputs.pending =
      enqueue_span(problem.reference, problem.compute, static_cast<T*>(problem.directions), device);
  enqueue_prepare(plan, device);
}

template <class T>
__device__ void scale_part(const ScaleProblem::Part& part, T scale) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < part.count; i += threads) {
    const T value = scale * static_cast<const T*>(part.saved)[i];
    switch (part.type) {
      case Float::f16:
        static_cast<Half*>(part.scaled)[i] = Half(static_cast<float>(value));
        break;
      case Float::bf16:
        static_cast<BFloat16*>(part.scaled)[i] = BFloat16(static_cast<float>(value));
        break;
      case Float::f32:
        static_cast<float*>(part.scaled)[i] = static_cast<float>(value);
        break;
      default:
        static_cast<double*>(part.scaled)[i] = value;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) scale_kernel(const ScaleProblem problem) {
  const T scale = *static_cast<const T*>(problem.scale);
  scale_part(problem.parts[0], scale);
  scale_part(problem.parts[1], scale);
}

template <class T>
void run_as(const ScaleProblem& problem, const Device& device) {
  const int blocks = blocks_for(std::max(problem.parts[0].count, problem.parts[1].count), kThreads);
  if (blocks > 0) launch("scale", scale_kernel<T>, blocks, kThreads, 0, device.stream, problem);
}

template <class Problem>
void run_in_compute_type(const Problem& problem, const Device& device) {
  if (problem.compute == Float::f64) return run_as<double>(problem, device);
  run_as<float>(problem, device);
}

}  // namespace

void run(const LossProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

void run(const ProjectionProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

void run(const BasisProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

void run(const ScaleProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

}  // namespace camels::cuda
