// Preloaded, it asks a hook before each call that changes a disk. The hook
// returns the errno to fail with, or 0.
#include <dlfcn.h>
#include <unistd.h>
#include <cerrno>
#include <cstdio>
#include <string>

extern "C" {
int (*disk_hook)(const char* call, const char* path) = nullptr;
}

namespace {

bool Fails(const char* call, const char* path) {
  static thread_local bool in_hook = false;
  if (disk_hook == nullptr || in_hook) return false;
  in_hook = true;
  const int error = disk_hook(call, path);
  in_hook = false;
  if (error != 0) errno = error;
  return error != 0;
}

// Sockets and pipes cannot seek, and their callers must not wait for the hook.
bool Fails(const char* call, int file) {
  return file > STDERR_FILENO && lseek(file, 0, SEEK_CUR) >= 0 &&
         Fails(call, ("/proc/self/fd/" + std::to_string(file)).c_str());
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

extern "C" {
ssize_t write(int file, const void* bytes, size_t size) {
  static const auto real = REAL(write);
  if (!Fails("write", file)) return real(file, bytes, size);
  const int error = errno;
  real(file, bytes, size / 2);
  errno = error;
  return -1;
}
size_t fwrite(const void* items, size_t size, size_t count, FILE* file) {
  static const auto real = REAL(fwrite);
  return Fails("write", fileno(file)) ? 0 : real(items, size, count, file);
}
int fsync(int file) { return Fails("sync", file) ? -1 : REAL(fsync)(file); }
int fdatasync(int file) { return fsync(file); }
int rename(const char* from, const char* to) noexcept {
  return Fails("rename", to) ? -1 : REAL(rename)(from, to);
}
int unlink(const char* path) noexcept {
  return Fails("unlink", path) ? -1 : REAL(unlink)(path);
}
}
