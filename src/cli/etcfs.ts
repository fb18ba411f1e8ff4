import { defineEtcfs } from './etcfs-commands.js';
import { runProgram } from './program.js';

await runProgram('etcfs', 'A cluster filesystem on etcd and one shared disk, served over NFSv3.', defineEtcfs);
