// A cooperative launch starts only once all its blocks fit the GPU. If it asked for every
// multiprocessor, it would wait for whatever runs on another stream, such as a collective.
#pragma once

namespace jaxops::cuda {

// Of `count` multiprocessors, or of the blocks that fill them, those that one cooperative launch
// may ask for. An H100 keeps 24 of its 132, and each block of a collective takes about one.
constexpr int LeavingRoom(int count) { return count - count * 3 / 16; }

}  // namespace jaxops::cuda
