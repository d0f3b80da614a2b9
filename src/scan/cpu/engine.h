// The scan engine's CPU entry point.
#pragma once

#include "core/status.h"
#include "core/workspace.h"
#include "cpu/level.h"
#include "cpu/threads.h"
#include "scan/contract.h"

namespace jaxops::scan {

template <cpu::Level kLevel>
Status RunAt(const Sweep& sweep, Workspace workspace, const cpu::Threads& threads);

}  // namespace jaxops::scan
