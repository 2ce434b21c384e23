#include "kernels/service/transport.h"

#include <dlfcn.h>

#include "kernels/base/failure.h"

namespace carls {
namespace {

const Transport* Load() {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(&Load), &own);
  std::string path = own.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, "libcarls.grpc.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (void* found = library ? dlsym(library, "kCarlsTransport") : nullptr)
    return static_cast<const Transport*>(found);
  Fail(Code::kUnimplemented,
       "Servers and remote tables need the gRPC in `tensorflow` 2.22, which "
       "older versions and `tensorflow-cpu` lack. Run `pip uninstall "
       "tensorflow-cpu`, then `pip install --force-reinstall "
       "'tensorflow==2.22.*'`, and install carls-ops again. Local tables work "
       "as it is. The loader said: ",
       dlerror());
}

}  // namespace

void CheckProtocols(int64_t server, int64_t client) {
  if (server == client) return;
  Fail(Code::kUnimplemented, "The server has protocol ", server,
       ", and the client has protocol ", client,
       ". Upgrade carls-ops or carls-lite on the ",
       server < client ? "server" : "client",
       ", so that both have one release.");
}

const Transport* LoadTransport() {
  if (const Transport* substitute = substitute_transport) return substitute;
  static const Transport* const loaded = Load();
  return loaded;
}

}  // namespace carls
