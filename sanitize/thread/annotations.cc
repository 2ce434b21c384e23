// Tells ThreadSanitizer of the synchronization that happens inside TensorFlow's
// library, where it cannot look. The linker sends our calls of each symbol to
// its __wrap_ twin.
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

#define CARLS_QUOTE_TOKEN(token) #token
#define CARLS_QUOTE(macro) CARLS_QUOTE_TOKEN(macro)
// The namespace is lts_YYYYMMDD, of 12 characters.
#define CARLS_ABSL "4absl12" CARLS_QUOTE(ABSL_OPTION_INLINE_NAMESPACE_NAME)

// Declares Real##name, and begins the definition of what replaces it.
#define CARLS_WRAP(symbol, Result, name, ...)           \
  Result Real##name(__VA_ARGS__) asm("__real_" symbol); \
  Result name(__VA_ARGS__) asm("__wrap_" symbol);       \
  Result name(__VA_ARGS__)

namespace carls::sanitize {
namespace {

constexpr unsigned kShared = __tsan_mutex_read_lock;

// The real calls stay outside the pairs of annotations, between which the
// sanitizer would ignore what a Condition reads.
void NoteLocked(absl::Mutex* mutex, unsigned flags) {
  __tsan_mutex_pre_lock(mutex, flags);
  __tsan_mutex_post_lock(mutex, flags, 0);
}

void NoteUnlocking(absl::Mutex* mutex, unsigned flags) {
  __tsan_mutex_pre_unlock(mutex, flags);
  __tsan_mutex_post_unlock(mutex, flags);
}

}  // namespace

CARLS_WRAP("_ZN" CARLS_ABSL "5Mutex4lockEv", void, Lock, absl::Mutex* mutex) {
  RealLock(mutex);
  NoteLocked(mutex, 0);
}

CARLS_WRAP("_ZN" CARLS_ABSL "5Mutex6unlockEv", void, Unlock,
           absl::Mutex* mutex) {
  NoteUnlocking(mutex, 0);
  RealUnlock(mutex);
}

CARLS_WRAP("_ZN" CARLS_ABSL "5Mutex8try_lockEv", bool, TryLock,
           absl::Mutex* mutex) {
  const bool locked = RealTryLock(mutex);
  if (locked) NoteLocked(mutex, __tsan_mutex_try_lock);
  return locked;
}

// The lock's only member points to its mutex.
CARLS_WRAP("_ZN" CARLS_ABSL "19ReleasableMutexLock7ReleaseEv", void, Release,
           absl::Mutex** lock) {
  NoteUnlocking(*lock, 0);
  RealRelease(lock);
}

CARLS_WRAP("_ZN" CARLS_ABSL "5Mutex11lock_sharedEv", void, LockShared,
           absl::Mutex* mutex) {
  RealLockShared(mutex);
  NoteLocked(mutex, kShared);
}

CARLS_WRAP("_ZN" CARLS_ABSL "5Mutex13unlock_sharedEv", void, UnlockShared,
           absl::Mutex* mutex) {
  NoteUnlocking(mutex, kShared);
  RealUnlockShared(mutex);
}

// We await only under an exclusive lock.
CARLS_WRAP("_ZN" CARLS_ABSL
           "5Mutex11AwaitCommonERKNS0_9ConditionENS0_"
           "24synchronization_internal13KernelTimeoutE",
           bool, Await, absl::Mutex* mutex, const absl::Condition& condition,
           absl::synchronization_internal::KernelTimeout timeout) {
  NoteUnlocking(mutex, 0);
  const bool holds = RealAwait(mutex, condition, timeout);
  NoteLocked(mutex, 0);
  return holds;
}

CARLS_WRAP("_ZN" CARLS_ABSL
           "7CondVar10WaitCommonEPNS0_5MutexENS0_"
           "24synchronization_internal13KernelTimeoutE",
           bool, WaitForSignal, absl::CondVar* signal, absl::Mutex* mutex,
           absl::synchronization_internal::KernelTimeout timeout) {
  NoteUnlocking(mutex, 0);
  const bool timed_out = RealWaitForSignal(signal, mutex, timeout);
  NoteLocked(mutex, 0);
  return timed_out;
}

CARLS_WRAP("_ZN" CARLS_ABSL "12Notification6NotifyEv", void, Notify,
           absl::Notification* notification) {
  __tsan_release(notification);
  RealNotify(notification);
}

CARLS_WRAP("_ZNK" CARLS_ABSL "12Notification19WaitForNotificationEv", void,
           Wait, absl::Notification* notification) {
  RealWait(notification);
  __tsan_acquire(notification);
}

CARLS_WRAP("_ZNK" CARLS_ABSL
           "12Notification30WaitForNotificationWithTimeoutENS0_8DurationE",
           bool, WaitFor, absl::Notification* notification,
           absl::Duration time) {
  const bool notified = RealWaitFor(notification, time);
  if (notified) __tsan_acquire(notification);
  return notified;
}

CARLS_WRAP("_ZN" CARLS_ABSL "15BlockingCounter14DecrementCountEv", bool,
           Decrement, void* counter) {
  __tsan_release(counter);
  return RealDecrement(counter);
}

CARLS_WRAP("_ZN" CARLS_ABSL "15BlockingCounter4WaitEv", void, WaitForZero,
           void* counter) {
  RealWaitForZero(counter);
  __tsan_acquire(counter);
}

}  // namespace carls::sanitize
