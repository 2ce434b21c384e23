#include "kernels/service/access.h"

#include <arpa/inet.h>
#include <algorithm>
#include <cstdlib>
#include <iterator>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/failure.h"
#include "kernels/base/limits.h"
#include "kernels/io/files.h"

namespace carls {
namespace {

constexpr absl::string_view kPemStart = "-----BEGIN CERTIFICATE-----";

std::string ReadCertificates(const std::string& given) {
  std::string text = CleanPem(given);
  if (given.empty() || absl::StrContains(text, kPemStart)) return text;
  // Text of another kind may be a secret, so it is not shown as a path.
  const bool is_path = given.find_first_of("\r\n") == given.npos;
  if (is_path) {
    text = CleanPem(OpenFile(given)->ReadUpTo(0, 16 << 20));
    if (absl::StrContains(text, kPemStart)) return text;
  }
  Refuse("root_certificates",
         is_path ? absl::StrCat(", the file ", given, ",") : "",
         " has no line ", kPemStart, ".");
}

}  // namespace

std::string CleanPem(absl::string_view text) {
  // PEM is ASCII, which leaves out byte-order marks and the zeros of UTF-16.
  std::string ascii;
  std::copy_if(text.begin(), text.end(), std::back_inserter(ascii),
               [](char c) { return c != 0 && absl::ascii_isascii(c); });
  std::string clean;
  for (absl::string_view line :
       absl::StrSplit(ascii, absl::ByAnyChar("\r\n"), absl::SkipWhitespace()))
    absl::StrAppend(&clean, absl::StripAsciiWhitespace(line), "\n");
  return clean;
}

bool IsLoopback(const std::string& host) {
  in_addr v4;
  in6_addr v6;
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1)
    return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1)
    return IN6_IS_ADDR_LOOPBACK(&v6);
  return absl::EqualsIgnoreCase(host, "localhost");
}

std::string JoinAddress(absl::string_view host, int port) {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

std::string HostOf(absl::string_view address) {
  const size_t colon = address.rfind(':');
  absl::string_view host = address.substr(0, colon);
  const bool bracketed =
      absl::StartsWith(host, "[") && absl::EndsWith(host, "]");
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto fits = [&](char c) {
    return absl::ascii_isalnum(c) ||
           absl::StrContains(bracketed ? ":." : ".-_", c);
  };
  if (int port = 0; colon != address.npos && !host.empty() &&
                    std::all_of(host.begin(), host.end(), fits) &&
                    absl::SimpleAtoi(address.substr(colon + 1), &port) &&
                    port > 0 && port < 65536 &&
                    address == JoinAddress(host, port)) {
    return std::string(host);
  }
  Refuse("service_address is \"", absl::CHexEscape(address),
         "\", but must be HOST:PORT, such as \"127.0.0.1:7000\".");
}

std::string CleanToken(absl::string_view token) {
  token = absl::StripAsciiWhitespace(token);
  CheckRange("The token's length", token.size(), 1, 4096);
  const auto bad =
      std::find_if_not(token.begin(), token.end(), absl::ascii_isprint);
  if (bad == token.end()) return std::string(token);
  Refuse("The token must be one line of printable ASCII, but its byte ",
         bad - token.begin() + 1, " is not.");
}

Credentials Credentials::FromEnvironment() {
  const auto read = [](const char* name) {
    return std::string(absl::NullSafeStringView(std::getenv(name)));
  };
  return {read("CARLS_TOKEN"), read("CARLS_ROOT_CERTIFICATES")};
}

ChannelOptions ChannelOptionsFor(const std::string& address,
                                 const Credentials& credentials) {
  const std::string host = HostOf(address);
  ChannelOptions options;
  options.address = address;
  if (!credentials.token.empty()) options.token = CleanToken(credentials.token);
  options.root_certificates = ReadCertificates(credentials.root_certificates);
  // To a client, the address of every interface is this machine too.
  const bool here = IsLoopback(host) || host == "0.0.0.0" || host == "::";
  options.tls =
      !options.root_certificates.empty() || (!options.token.empty() && !here);
  return options;
}

}  // namespace carls
