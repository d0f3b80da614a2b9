// One kernel for every phase of a sweep. In a tile, each thread composes its patch's steps, the
// block predicts each patch's first state from those maps, and each thread takes its steps from
// there. If a patch then ends elsewhere than predicted, the slices take their steps one by one.
#include "cuda/dispatch.cuh"
#include "scan/cuda/patch.cuh"

namespace jaxops::scan {
namespace {

template <typename T, Access kAccess, bool kIsTransposed>
class Sweeper {
  using Array = Patch<T, kAccess>;
  using Number = typename Array::Number;
  using Values = typename Array::Values;
  static constexpr int kChannels = Array::kChannels, kSteps = Array::kSteps;
  using Sizes = Column<decltype(SizeOf(Number{})), kChannels>;

 public:
  using Shared = typename Slices<Values>::Shared;

  __device__ Sweeper(const Sweep& sweep, const Plan& plan, Shared& shared)
      : sweep_(sweep), plan_(plan), slices_(plan, shared) {
    const unsigned group = blockIdx.x % unsigned(plan.groups);
    const int64_t column = int64_t{group} * (kThreads >> plan.slice_bits) + slices_.column();
    chunk_ = blockIdx.x / unsigned(plan.groups);
    exists_ = column < plan.columns;
    channel_ = exists_ ? column * kChannels : 0;
    at_ = sweep.Locate(channel_), factor_at_ = sweep.a.Locate(channel_);
    if (kAccess == Access::kAlongRaggedTime)
      lead_ = (sweep.reverse ? -(at_ + sweep.time) : at_) & (kSteps - 1);
    if (sweep.a.is_constant) constant_ = Read(sweep.a.data, factor_at_, sweep.a.strides[0]);
  }

  __device__ void Run() {
    const Phase phase = plan_.phase;
    const ChunkArrays& chunks = plan_.of_chunks;
    if (phase == Phase::kFinish && !IsAnyChunkInDoubt()) return AddUpChunks();
    const bool is_chunk = phase == Phase::kSummarize || phase == Phase::kRunChunks;
    const int64_t first = chunk_ * plan_.tiles_of_chunk;
    const int64_t end = is_chunk ? Min(first + plan_.tiles_of_chunk, plan_.tiles) : plan_.tiles;
    if (phase == Phase::kSummarize) return Summarize(first, end);

    Values state = chunk_ > 0 ? Read(chunks.ends, OfChunk(chunk_ - 1)) : OrZeros(sweep_.start);
    Values sum = {};
    Sizes sizes;
#pragma unroll 1
    for (int64_t tile = first; tile < end; ++tile)
      sum = sum + RunTile(Load(tile, true), state, sizes);

    if (is_chunk && slices_.is_last() && exists_) {
      chunks.doubts[OfChunk(chunk_)] =
          end < plan_.tiles && !AllAgree(state, Read(chunks.ends, OfChunk(chunk_)), sizes);
    }
    if (sweep_.final && end == plan_.tiles) Write(sweep_.final, channel_, state);
    if constexpr (kIsTransposed) {
      if (!sweep_.summed_gradients) return;
      Write(is_chunk ? chunks.sums : sweep_.summed_gradients, OfChunk(chunk_), Total(sum));
    }
  }

 private:
  struct Loaded {
    Steps steps;
    Array a, inputs, states;
    Values state_beyond;
  };

  __device__ int64_t OfChunk(int chunk) const { return chunk * sweep_.channels() + channel_; }

  // Of the wide arrays, which may lie anywhere.
  __device__ static Values Read(const void* array, int64_t at, int64_t stride = 1) {
    return Values::From([&](int i) { return static_cast<const Number*>(array)[at + i * stride]; });
  }

  __device__ void Write(void* array, int64_t at, const Values& values) const {
    if (!slices_.is_last() || !exists_) return;
    Each<kChannels>([&](int i) { static_cast<Number*>(array)[at + i] = values.of[i]; });
  }

  __device__ Values OrZeros(const void* channels) const {
    return channels ? Read(channels, channel_) : Values{};
  }

  __device__ int64_t FirstStep(int64_t tile) const {
    return ((tile << plan_.slice_bits) + slices_.index()) * kSteps - lead_;
  }

  __device__ Steps StepsOf(int64_t tile, int64_t at, int64_t stride) const {
    const int64_t step = FirstStep(tile), time = sweep_.reverse ? sweep_.time - 1 - step : step;
    return {at + time * stride, sweep_.reverse ? -stride : stride, step < 0 ? lead_ : 0,
            exists_ ? static_cast<int>(Clamp(sweep_.time - step, 0, kSteps)) : 0};
  }

  __device__ Loaded Load(int64_t tile, bool with_states) const {
    const Factors& a = sweep_.a;
    // Steps that do not exist change nothing.
    Loaded loaded = {StepsOf(tile, at_, sweep_.inner), Array(static_cast<T>(Number{1})), Array(),
                     Array()};
    const Steps steps = loaded.steps;
    with_states = kIsTransposed && with_states && sweep_.states;
    if (!a.is_constant)
      loaded.a.Load(a.data, StepsOf(tile, factor_at_, a.time_stride), a.strides[0] == 0);
    loaded.inputs.Load(sweep_.inputs, steps);
    if (with_states) {
      loaded.states.Load(sweep_.states, steps);
      loaded.state_beyond = FirstStep(tile) + kSteps < sweep_.time
                                ? Array::LoadStep(sweep_.states, steps.at + kSteps * steps.stride)
                                : OrZeros(sweep_.initial);
    }
    if (plan_.prefetches) {
      const Steps later = StepsOf(tile + 1, at_, sweep_.inner);
      if (!a.is_constant) Array::Prefetch(a.data, StepsOf(tile + 1, factor_at_, a.time_stride));
      Array::Prefetch(sweep_.inputs, later);
      if (with_states) Array::Prefetch(sweep_.states, later);
    }
    for (Array* array : {&loaded.a, &loaded.inputs, &loaded.states}) array->Arrange(sweep_.reverse);
    return loaded;
  }

  __device__ Values Factor(const Loaded& loaded, int k) const {
    const bool is_constant = sweep_.a.is_constant && Array::Has(loaded.steps, k);
    const Values varying = loaded.a[k];
    return Values::From([&](int i) { return is_constant ? constant_.of[i] : varying.of[i]; });
  }

  __device__ Affine<Values> Compose(const Loaded& loaded) const {
    Affine<Values> map = {Values::Ones(), {}};
    Each<kSteps>([&](int k) {
      const Values a = Factor(loaded, k), input = loaded.inputs[k];
      map = {a * map.factor, kIsTransposed ? a * (map.offset + input) : a * map.offset + input};
    });
    return map;
  }

  __device__ static Sizes SizesOf(const Values& values) {
    return Sizes::From([&](int i) { return SizeOf(values.of[i]); });
  }

  __device__ static bool AllAgree(const Values& x, const Values& y, const Sizes& sizes) {
    bool agree = true;
    Each<kChannels>([&](int i) { agree &= Agree(x.of[i], y.of[i], sizes.of[i]); });
    return agree;
  }

  // Writes the results, and returns the sum of the gradients. `sizes` are those of the state's
  // terms.
  __device__ Values TakeSteps(Loaded& loaded, Values& state, Sizes& sizes) const {
    const Steps steps = loaded.steps;
    Array outputs, gradients;
    T *output_at = static_cast<T*>(sweep_.outputs) + steps.at,
      *gradient_at = static_cast<T*>(sweep_.gradients) + steps.at;
    Values sum = {};
    sizes = SizesOf(state);
    for (Array* array : {&loaded.a, &loaded.inputs, &loaded.states}) array->ForgetWidened();
    Each<kSteps>([&](int k) {
      const Values a = Factor(loaded, k), input = loaded.inputs[k];
      const Values output = Step<kIsTransposed>(a, input, state);
      sizes = kIsTransposed ? SizesOf(a) * (sizes + SizesOf(input))
                            : SizesOf(a) * sizes + SizesOf(input);
      outputs.Store(output_at, steps, k, output);
      output_at = Advanced(output_at, steps.stride);
      if (!kIsTransposed) return;
      const bool is_inside = k + 1 < kSteps && Array::Has(steps, k + 1);
      const Values inside = loaded.states[(k + 1) % kSteps];
      const Values gradient = output * Values::From([&](int i) {
                                return is_inside ? inside.of[i] : loaded.state_beyond.of[i];
                              });
      gradients.Store(gradient_at, steps, k, gradient, sweep_.gradients);
      gradient_at = Advanced(gradient_at, steps.stride);
      if (Array::Has(steps, k)) sum = sum + gradient;
    });
    return sum;
  }

  __device__ Values RunTile(Loaded loaded, Values& state, Sizes& sizes) {
    const Values start = state;
    const auto predicted = slices_.Carry(start, Compose(loaded));
    state = predicted.before;
    // Turn -1 is for all slices at once. One loop, so that the steps' code stands once.
    Values sum;
#pragma unroll 1
    for (int turn = -1; turn < slices_.count(); ++turn) {
      if (turn < 0 || turn == slices_.index()) sum = TakeSteps(loaded, state, sizes);
      const bool is_off =
          turn < 0 && exists_ && !slices_.is_last() && !AllAgree(state, predicted.after, sizes);
      const bool is_any_off = slices_.HandOn(turn < 0 ? slices_.count() - 1 : turn, state, is_off);
      if (turn < 0 && !is_any_off) break;
      if (turn < 0) state = start;
    }
    return sum;
  }

  __device__ void Summarize(int64_t first, int64_t end) {
    Affine<Values> map = {Values::Ones(), {}};
#pragma unroll 1
    for (int64_t tile = first; tile < end; ++tile) {
      map = slices_.Carry(map, Compose(Load(tile, false))).after;  // right in the last slice
      __syncthreads();
    }
    Write(plan_.of_chunks.factors, OfChunk(chunk_), map.factor);
    Write(plan_.of_chunks.offsets, OfChunk(chunk_), map.offset);
  }

  // Over the slices, for the last of them.
  __device__ Values Total(const Values& term) const {
    return slices_.Carry(Values{}, {Values::Ones(), term}).after;
  }

  __device__ bool IsAnyChunkInDoubt() const {
    bool doubt = false;
    for (int chunk = slices_.index(); chunk < plan_.chunks; chunk += slices_.count()) {
      doubt |= plan_.of_chunks.doubts[OfChunk(chunk)];
    }
    return __syncthreads_or(doubt && exists_);
  }

  __device__ void AddUpChunks() const {
    if (!kIsTransposed || !sweep_.summed_gradients) return;
    Values sum = {};
    for (int chunk = slices_.index(); chunk < plan_.chunks; chunk += slices_.count()) {
      sum = sum + Read(plan_.of_chunks.sums, OfChunk(chunk));
    }
    Write(sweep_.summed_gradients, channel_, Total(sum));
  }

  const Sweep& sweep_;
  const Plan& plan_;
  Slices<Values> slices_;
  int chunk_;
  bool exists_;
  int64_t channel_, at_, factor_at_;
  int lead_ = 0;  // steps of the first patch that lie before the row's
  Values constant_ = {};
};

// A forward scan of floats along time needs so few registers that a third block fits an SM.
template <typename T, Access kAccess, bool kIsTransposed>
constexpr int kBlocksPerSm =
    std::is_same_v<T, float> && kAccess == Access::kAlongTime && !kIsTransposed ? 3 : 2;

template <typename T, Access kAccess, bool kIsTransposed>
__global__ __launch_bounds__(kThreads, kBlocksPerSm<T, kAccess, kIsTransposed>) void Scan(
    const __grid_constant__ Sweep sweep, const __grid_constant__ Plan plan) {
  using Thread = Sweeper<T, kAccess, kIsTransposed>;
  __shared__ typename Thread::Shared shared;
  Thread(sweep, plan, shared).Run();
}

template <typename T, Access kAccess>
Status LaunchWith(const Sweep& sweep, const Plan& plan, cudaStream_t stream) {
  const int64_t blocks = plan.groups * (plan.phase == Phase::kFinish ? 1 : plan.chunks);
  return cuda::Launch(sweep.is_transposed ? Scan<T, kAccess, true> : Scan<T, kAccess, false>,
                      {blocks, 0, kThreads}, stream, sweep, plan);
}

template <typename T>
Status LaunchFor(const Sweep& sweep, const Plan& plan, cudaStream_t stream) {
  if (plan.access == Access::kAlongTime)
    return LaunchWith<T, Access::kAlongTime>(sweep, plan, stream);
  if (plan.access == Access::kAlongRaggedTime)
    return LaunchWith<T, Access::kAlongRaggedTime>(sweep, plan, stream);
  if constexpr (PatchChannels(Access::kAcrossChannels, sizeof(T)) > 1) {
    if (plan.access == Access::kAcrossChannels)
      return LaunchWith<T, Access::kAcrossChannels>(sweep, plan, stream);
  }
  return LaunchWith<T, Access::kElements>(sweep, plan, stream);
}

}  // namespace

Status Launch(const Sweep& sweep, const Plan& plan, cudaStream_t stream) {
  return cuda::DispatchDType(sweep.dtype, [&]<typename T>(T) {
    if constexpr (cuda::kIsFloat<T>) {
      return (sweep.is_complex ? LaunchFor<Complex<cuda::Wide<T>>> : LaunchFor<T>)(sweep, plan,
                                                                                   stream);
    } else {
      return Status::Error("this needs a floating dtype");
    }
  });
}

}  // namespace jaxops::scan
