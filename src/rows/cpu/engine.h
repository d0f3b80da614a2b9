// The row engine's CPU entry points.
#pragma once

#include "core/status.h"
#include "core/workspace.h"
#include "cpu/level.h"
#include "cpu/threads.h"
#include "rows/attention.h"
#include "rows/contract.h"
#include "rows/ties.h"

namespace jaxops::rows {

template <cpu::Level kLevel>
Status RunAt(const MapArgs& args, Workspace workspace, const cpu::Threads& threads);
template <cpu::Level kLevel>
Status RunAt(const DotArgs& args, const cpu::Threads& threads);
template <cpu::Level kLevel>
Status RunAt(const StepArgs& args, Workspace workspace, const cpu::Threads& threads);
template <cpu::Level kLevel>
Status RunAt(const AttentionArgs& args, Workspace workspace, const cpu::Threads& threads);
template <cpu::Level kLevel>
Status RunAt(const AttentionGradientArgs& args, Workspace workspace, const cpu::Threads& threads);
template <cpu::Level kLevel>
Status RunAt(const CountedExtremumArgs& args, Workspace workspace, const cpu::Threads& threads);
template <cpu::Level kLevel>
Status RunAt(const TiedSumArgs& args, Workspace workspace, const cpu::Threads& threads);

// These have no use for vectors.
Status Run(const SortArgs& args, Workspace workspace, const cpu::Threads& threads);
Status Run(const StartsArgs& args, const cpu::Threads& threads);
Status Run(const DuplicatesArgs& args, Workspace workspace, const cpu::Threads& threads);
Status Run(const OffsetsArgs& args, Workspace workspace, const cpu::Threads& threads);

}  // namespace jaxops::rows
