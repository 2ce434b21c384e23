// Each gives one table's code something in the place of a valid input, and then
// uses whatever was accepted.
#pragma once

#include "sanitize/address/fuzzing.h"

namespace carls::sanitize {

extern const Target kSaves, kChanges, kDataDirectories;
// What a server is sent, for every method of the service, and what a client is.
extern const Target kRequests, kReplies;
// What shards and mirrored workers send each other, and a save of shards.
extern const Target kOffers, kGradients, kShardedSaves;

// Draws, trains and searches across shards, with valid inputs.
void JoinShards(Round& round);

}  // namespace carls::sanitize
