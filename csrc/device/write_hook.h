// The write hook: a one-shot callback that fires before anyone gets a writable pointer to a storage. A
// storage whose hook has yet to fire is "armed".
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Runs under an exclusive Lock. If it throws, the storage stays armed.
using WriteCallback = void (*)(c10::StorageImpl&);

// False in a process that cannot hook writes safely, where no storage may be armed.
bool can_arm();

// A quick test that needs no lock. True also for a storage that torch itself made copy-on-write.
bool may_be_armed(const c10::StorageImpl& storage);

// The allocator that the storage had before it was ever armed.
const c10::Allocator* real_allocator(const c10::StorageImpl& storage);

// arm() and disarm() need the Lock. arm() needs an unarmed storage from the device's own allocator, and the
// same callback each time.
void arm(c10::StorageImpl& storage, WriteCallback callback);
// Does nothing if the hook has fired already.
void disarm(c10::StorageImpl& storage);

// Between these two calls, growing an armed storage waits for the queues first. Where the hook itself sees a
// resize, they do nothing. Both need the Lock.
void hook_resizes(c10::StorageImpl& storage);
void unhook_resizes(c10::StorageImpl& storage);

} // namespace eagerlayout
