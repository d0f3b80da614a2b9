// The recurrence engine's CPU entry point.
#pragma once

#include "core/status.h"
#include "core/workspace.h"
#include "cpu/level.h"
#include "cpu/threads.h"
#include "recurrence/contract.h"

namespace jaxops::recurrence {

template <cpu::Level kLevel>
Status RunAt(const Sweep& sweep, Workspace, const cpu::Threads& threads);

}  // namespace jaxops::recurrence
