#include "kernels/service/transport.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace carls {
namespace {

absl::StatusOr<const Transport*> Load() {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(&Load), &own);
  std::string path = own.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, "libcarls.grpc.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (void* found = library ? dlsym(library, "kCarlsTransport") : nullptr)
    return static_cast<const Transport*>(found);
  return absl::UnimplementedError(absl::StrCat(
      "Servers and remote tables need the gRPC in `tensorflow` 2.22, which "
      "older versions and `tensorflow-cpu` lack. Run `pip uninstall "
      "tensorflow-cpu`, then `pip install --force-reinstall "
      "'tensorflow==2.22.*'`, and install carls-ops again. Local tables work "
      "as it is. The loader said: ",
      dlerror()));
}

}  // namespace

absl::Status CheckProtocols(int64_t server, int64_t client) {
  if (server == client) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(
      "The server has protocol ", server, ", and the client has protocol ",
      client, ". Upgrade carls-ops or carls-lite on the ",
      server < client ? "server" : "client",
      ", so that both have one release."));
}

absl::StatusOr<const Transport*> LoadTransport() {
  if (const Transport* substitute = substitute_transport) return substitute;
  static const auto* const loaded =
      new absl::StatusOr<const Transport*>(Load());
  return *loaded;
}

}  // namespace carls
