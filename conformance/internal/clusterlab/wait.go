package clusterlab

import "time"

// Patience is how long the lab waits for anything that must happen.
const Patience = 3 * time.Minute
