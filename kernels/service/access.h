// Addresses and secrets. No error here shows a token.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "kernels/service/transport.h"

namespace carls {

// Whether `host`, which has no brackets, can only be this machine.
bool IsLoopback(const std::string& host);

std::string JoinAddress(absl::string_view host, int port);
// The host of "HOST:PORT" or "[HOST]:PORT".
std::string HostOf(absl::string_view address);

// Without the white space around it.
std::string CleanToken(absl::string_view token);

// PEM as OpenSSL reads it, whatever its Unicode encoding and line ends.
std::string CleanPem(absl::string_view text);

struct Credentials {
  // From CARLS_TOKEN and CARLS_ROOT_CERTIFICATES.
  static Credentials FromEnvironment();

  std::string token;
  // PEM text, or the path of a file of it.
  std::string root_certificates;
};

// Uses TLS if there are certificates, or if a token would leave this machine.
ChannelOptions ChannelOptionsFor(const std::string& address,
                                 const Credentials& credentials);

}  // namespace carls
